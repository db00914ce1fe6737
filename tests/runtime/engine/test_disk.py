"""Long prompts outlast their process, and no state of that cache harms a reply."""

import json
import os
import random
import shutil
import subprocess
import sys
import zipfile

import pytest

import localspec
from localspec.api.model import engine_of
from localspec.engine import pipeline
from localspec.engine.cache import disk
from localspec.options import request_options
from tests.support import tiny
from tests.support.planning import EXACT
from tests.support.processes import localspec_command
from tests.support.systems import is_private
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 12, "seed": 1}
LONG = noise(600)
ON_DISK = {"disk_cache": 4096}


def complete(model, prompt, label, salt=None):
    options = request_options(BRIEF | {"cache_salt": salt})
    return finished(model._reply(model._prompts().raw(prompt, False), options, label))


def ask(path, prompt=LONG, label="", salt=None, **options):
    """One request to a model that is loaded for it alone."""
    with localspec.load(path, None, **EXACT | ON_DISK | options) as model:
        return complete(model, prompt, label, salt)


def stored():
    return sorted(disk.folder().glob("*"))


def test_a_second_question_about_a_file(roomy, tmp_path):
    (tmp_path / "notes.txt").write_text(noise(1400))

    def run(question, *flags):
        exact = ["--kv-type", "f32", "--no-flash-attention", "--seed", 1, "--max-tokens", 12]
        given = [roomy["llama"], question, "--file", tmp_path / "notes.txt", *exact, *flags]
        return json.loads(localspec_command("run", *given, "--json").stdout)

    assert run("Who?", "--disk-cache", 99)["stats"]["cached_tokens"] == 0
    second, without = run("And where?", "--disk-cache", 99), run("And where?")
    assert second["stats"]["cached_tokens"] >= 1400
    assert (without["stats"]["cached_tokens"], without["text"]) == (0, second["text"])
    assert localspec_command("cache").stdout.startswith("1 file, ")
    assert localspec_command("cache", "--clear").stdout.startswith("0 files, ")
    assert stored() == []


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35", "mamba"])
def test_every_kind_of_model_comes_back(fresh, roomy, kind):
    ask(roomy[kind], LONG + noise(40, 1))
    reply = ask(roomy[kind], LONG + noise(40, 2))
    assert reply.stats.cached_tokens >= 512
    assert reply.tokens == fresh(roomy[kind], LONG + noise(40, 2), **BRIEF)


def test_a_draft_keeps_its_prompt_too(load, roomy):
    for expected in (0, 600):
        model = load(roomy["llama"], roomy["llama"], **ON_DISK)
        [draft], read = engine_of(model).drafts, []
        decode = draft.context._decode
        draft.context._decode = lambda parts, read=read, decode=decode: (
            read.extend(parts[0].tokens) or decode(parts)
        )
        finished(model.complete(LONG, speculation=2, **BRIEF))
        model.close()
        assert (len(read) < 100) == bool(expected)


def test_only_the_owner_can_read_it(roomy):
    before = os.umask(0)
    try:
        ask(roomy["llama"])
    finally:
        os.umask(before)
    assert [is_private(path) for path in (disk.folder(), *stored())] == [True, True]


def test_other_weights_or_settings_do_not_find_it(roomy, tmp_path):
    path = shutil.copy(roomy["llama"], tmp_path / "m.gguf")
    ask(path)
    assert ask(path, kv_type="f16").stats.cached_tokens == 0
    assert ask(path, threads=2, parallel=1).stats.cached_tokens == 599
    tiny.random_model(path, noise=0.5, context=4096)
    assert ask(path).stats.cached_tokens == 0


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35", "mamba"])
def test_it_serves_any_context_that_holds_it(roomy, kind):
    expected = ask(roomy[kind], context=2048).tokens
    for context in (1024, 4096):
        reply = ask(roomy[kind], context=context)
        assert (reply.tokens, reply.stats.cached_tokens >= 512) == (expected, True)
    assert ask(roomy[kind], LONG[:400], context=512).stats.cached_tokens == 0


def test_keys_that_depend_on_the_context_serve_no_other(tmp_path):
    path = tiny.long_rope_model(tmp_path / "m.gguf", original_context=1024)
    short, long, again = (ask(path, context=size) for size in (1024, 2048, 2048))
    assert short.tokens != long.tokens
    assert (long.stats.cached_tokens, again.stats.cached_tokens) == (0, 599)


def test_what_is_never_written(roomy):
    ask(roomy["llama"], noise(100))
    ask(roomy["llama"], disk_cache=0)
    ask(roomy["llama"], label=None)
    assert stored() == []


def test_only_the_same_salt_finds_it(roomy):
    salts = [None, "", "a", "b-*", "\ud800", "\ud801"]
    for expected in (0, 599):
        assert [ask(roomy["llama"], salt=s).stats.cached_tokens for s in salts] == [expected] * 6


def test_a_longer_sequence_replaces_its_prefix(roomy):
    ask(roomy["llama"])
    [first] = stored()
    ask(roomy["llama"], LONG + noise(300, 1))
    [second] = stored()
    assert second != first


def test_it_is_bounded_by_last_use(roomy):
    def reused(seed):
        return ask(roomy["llama"], noise(800, seed), disk_cache=2).stats.cached_tokens > 700

    assert [reused(seed) for seed in (1, 2, 1, 3, 1, 2)] == [False, False, True, False, True, False]
    assert 1e6 < sum(disk.sizes()) <= 2e6
    ask(roomy["llama"], noise(3000), disk_cache=2)
    assert len(stored()) == 2, "a text that is too large must not push the others out"


def test_a_sequence_that_leaves_memory_goes_to_disk(load, roomy, monkeypatch):
    monkeypatch.setattr(pipeline, "_TARGET_CACHE_SHARE", 0)
    model = load(roomy["llama"], context=1024, **ON_DISK)
    for seed in (1, 2):
        finished(model.complete(noise(600, seed), **BRIEF))
    assert len(stored()) == 1
    assert finished(model.complete(noise(600, 1), **BRIEF)).stats.cached_tokens == 599


def test_discarding_a_label_spares_the_others(load, roomy):
    ask(roomy["llama"], noise(600, 1), label="kept")
    ask(roomy["llama"], noise(600, 2), label="gone")
    model = load(roomy["llama"], **ON_DISK)
    complete(model, noise(600, 3), "gone")
    engine_of(model).discard("gone")
    model.close()
    reused = [ask(roomy["llama"], noise(600, n)).stats.cached_tokens > 500 for n in (1, 2, 3)]
    assert reused == [True, False, False]


def test_a_damaged_file_costs_only_time(roomy):
    expected = ask(roomy["llama"]).tokens
    [path] = stored()
    whole, chance = path.read_bytes(), random.Random(0)

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]

    places = [*chance.sample(range(4000), 4), len(whole) // 2]
    places += chance.sample(range(len(whole) - 130, len(whole)), 6)
    for damaged in (b"", whole[: len(whole) // 2], bytes(len(whole)), *map(flipped, places)):
        disk.clear()
        path.write_bytes(damaged)
        assert ask(roomy["llama"]).tokens == expected
    assert ask(roomy["llama"]).stats.cached_tokens == 599


def test_a_sound_archive_with_a_state_that_llama_cpp_refuses(roomy):
    expected = ask(roomy["llama"]).tokens
    [path] = stored()
    with zipfile.ZipFile(path) as archive:
        about, state = archive.read("about.json"), archive.read("state")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("about.json", about)
        archive.writestr("state", state[: len(state) // 2])
    reply = ask(roomy["llama"])
    assert (reply.tokens, reply.stats.cached_tokens) == (expected, 0)


def test_a_kill_while_writing(fresh, roomy):
    dies = f"""
import os, zipfile, localspec
zipfile.ZipFile.close = lambda archive: os._exit(9)
with localspec.load({str(roomy["llama"])!r}, None, **{EXACT | ON_DISK}) as model:
    model.complete({LONG!r}, max_tokens=3).text()
"""
    assert subprocess.run([sys.executable, "-c", dies]).returncode == 9
    assert [path.suffix for path in stored()] == [".part"]
    reply = ask(roomy["llama"])
    assert (reply.tokens, reply.stats.cached_tokens) == (fresh(roomy["llama"], LONG, **BRIEF), 0)


def test_a_folder_that_cannot_be_made(roomy):
    disk.folder().parent.mkdir(parents=True)
    disk.folder().write_text("in the way")
    assert ask(roomy["llama"]).tokens == ask(roomy["llama"]).tokens
    assert disk.folder().read_text() == "in the way"
