"""Repos as publishers lay them out: each name means one file, and the right one."""

import os
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library
from localspec_registry.install import installer, removal
from localspec_registry.install.import_files import import_path
from localspec_registry.library import catalog, index, projectors
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.heads import random_file
from tests.support.hub import COMMIT
from tests.support.processes import localspec_command, wait_until

LINK = "https://huggingface.co/a/b/blob/main/"


@pytest.fixture
def publish(hub, tmp_path):
    """Puts up a different model under each name."""

    def publish(*names):
        for number, name in enumerate(names):
            hub.put("a/b", name, tiny.random_model(tmp_path / "m.gguf", noise=0.1 * number))

    return publish


def pulled(name):
    return localspec.pull(name, draft=False).target


def holds(model, hub, file):
    return model.path.read_bytes() == hub.repos["a/b"][file]


def projector(path, width=64):
    keys, tensors = {"vision.projection_dim": width}, {"mm.weight": np.ones((4, 4), "f4")}
    path.parent.mkdir(parents=True, exist_ok=True)
    return tiny.write(path, "clip", keys, tensors, tiny.vocabulary())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "files",
    [
        ("tiny-Q4_K_M.gguf", "tiny-coder-Q4_K_M.gguf"),
        ("tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf"),
        ("tiny-Q4_K_M.gguf", "old/tiny-Q4_K_M.gguf"),
        ("Tiny-Q4_K_M.gguf", "tiny-q4_k_m.gguf"),
    ],
)
def test_files_that_share_a_tag_do_not_share_a_name(hub, publish, files, order):
    publish(*files)
    meant = {"a/b:Q4_K_M": files[0], LINK + files[1]: files[1], LINK + files[0]: files[0]}
    for name in list(meant)[:2][::order]:
        assert holds(pulled(name), hub, meant[name])
    assert len(library.scan().models) == 2
    for name, file in (meant | {"a/b": files[0]}).items():
        assert holds(library.resolve(name), hub, file)


@pytest.mark.parametrize("names", [("a b", "a_b"), ("模型", "别的")])
def test_names_that_a_folder_cannot_spell_keep_their_own_files(hub, publish, names):
    files = [f"{name}-Q4_0.gguf" for name in names]
    publish("t-Q4_0.gguf", *files)
    first, second = (pulled(LINK + file) for file in files)
    assert (holds(first, hub, files[0]), holds(second, hub, files[1])) == (True, True)
    removal.remove(removal.plan_removal(first.name))
    assert holds(library.resolve(LINK + files[1]), hub, files[1])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/b", "Q4_K_M/m.gguf"),
        ("hf.co/a/b:latest", "Q4_K_M/m.gguf"),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "Q8_0/m.gguf"),
        ("https://huggingface.co/a/b/tree/main/old/v1/", "old/v1/m-Q8_0.gguf"),
        ("a/b:Other-F16.gguf", "other-F16.gguf"),
    ],
)
def test_a_folders_link_and_ollamas_spellings_mean_their_file(hub, publish, name, file):
    publish("F16/m.gguf", "Q4_K_M/m.gguf", "Q8_0/m.gguf", "old/v1/m-Q8_0.gguf", "other-F16.gguf")
    assert holds(pulled(name), hub, file)
    assert holds(library.resolve(name), hub, file)


def test_a_link_never_runs_another_file_or_revision(hub, publish):
    publish("tiny-Q4_K_M.gguf", "tiny-coder-Q4_K_M.gguf")
    first = pulled("a/b:q4_k_m")
    pinned = LINK.replace("main", COMMIT) + "tiny-Q4_K_M.gguf"
    for link in (LINK + "tiny-coder-Q4_K_M.gguf", pinned):
        with pytest.raises(localspec.ModelNotFoundError, match="not installed"):
            library.resolve(link)
    assert pulled(pinned) == library.resolve(pinned) != first
    assert library.resolve("a/b:q4_k_m") == first


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mtp-file", "mtp-tiny-Q8_0.gguf"),
        ("assistant", "t-Q4_K_M.gguf"),
        ("dspark", "tiny-Q4_0.gguf"),
        ("eagle3", "eagle3-tiny-F16.gguf"),
    ],
)
def test_the_header_keeps_a_head_from_being_the_target(hub, publish, tmp_path, kind, name):
    hub.put("a/b", name, random_file(tmp_path / "h.gguf", kind))
    with pytest.raises(localspec.ModelNotFoundError, match=f"a draft head.*{LINK}{name}"):
        pulled("a/b")
    publish("tiny-MTP-UD-IQ2_XXS.gguf")
    assert holds(pulled("a/b"), hub, "tiny-MTP-UD-IQ2_XXS.gguf")
    assert [pulled(LINK + name)] == library.scan().heads
    with pytest.raises(localspec.ModelNotFoundError, match=r"Choose from: iq2_xxs\."):
        pulled(f"a/b:{name[:-5].rpartition('-')[2]}")


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("UD-Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("q4_k_xl", "tiny-Q4_K_XL.gguf"),
        ("Mxfp4_Moe", "tiny-MXFP4_MOE.gguf"),
        ("f16", "tiny-longer.f16.gguf"),
        ("i1-Q6_K", "tiny.i1-Q6_K.gguf"),
        ("APEX-Compact", "tiny-APEX-Compact.gguf"),
        ("Q5_0", "Q5_0/model.gguf"),
    ],
)
def test_any_tag_that_a_name_ends_in_pulls_and_runs_it(hub, publish, tag, file):
    others = ["tiny-UD-Q4_K_XL.gguf", "tiny-Q4_K_XL.gguf", "tiny-BF16.gguf", "Q3_K/model.gguf"]
    publish(*dict.fromkeys([*others, file]))
    for other in others:
        pulled(LINK + other)
    assert holds(pulled(f"a/b:{tag}"), hub, file)
    assert holds(library.resolve(f"A/B:{tag.swapcase()}"), hub, file)
    removal.remove(removal.plan_removal(f"a/b:{tag}"))
    assert not any(holds(model, hub, file) for model in library.scan().models)


@pytest.mark.parametrize("order", [1, -1])
def test_a_draft_that_was_asked_for_outlives_its_target(hub, files, tmp_path, order):
    target, draft = catalog.find("qwen3:14b")[0], catalog.find("qwen3:0.6b-q4_0")[0]
    hub.put(target.repo, target.file, tiny.random_model(tmp_path / "big.gguf", layers=8))
    hub.put(draft.repo, draft.file, files["good"])
    for entry in (draft, target)[::order]:
        localspec.pull(entry.name)
    removal.remove(removal.plan_removal(target.name))
    assert [model.name for model in library.scan().models] == [draft.name]


@pytest.mark.parametrize("damage", ["overwritten", "with its old time", "cut", "deleted"])
@pytest.mark.parametrize("file", ["tiny-Q8_0.gguf", "mmproj-F16.gguf"])
def test_pulling_again_fetches_just_what_has_changed(hub, publish, tmp_path, file, damage):
    publish("tiny-Q8_0.gguf")
    hub.put("a/b", "mmproj-F16.gguf", projector(tmp_path / "p.gguf"))
    path = pulled("a/b").path.with_name(file)
    data, stat = path.read_bytes(), path.stat()
    path.write_bytes(data[:-40] + (b"" if damage == "cut" else b"x" * 40))
    if damage == "with its old time":
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    if damage == "deleted":
        path.unlink()
    hub.requests.clear()
    assert not pulled("a/b").changed
    assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == hub.repos["a/b"]
    whole = [name for name in hub.repos["a/b"] for get in hub.gets(name) if "Range" not in get]
    assert (whole, len(library.scan().everything)) == ([file], 1)


@pytest.mark.parametrize("file", ["tiny-Q8_0.gguf", "new-Q8_0.gguf", "new-00001-of-00002.gguf"])
def test_a_download_that_is_no_model_leaves_the_earlier_files(hub, publish, tmp_path, file):
    publish("tiny-Q8_0.gguf", "new-00001-of-00002.gguf")
    hub.put("a/b", "mmproj-F16.gguf", projector(tmp_path / "p.gguf"))
    model = pulled("a/b:q8_0")
    before = {each: each.read_bytes() for each in model.path.parent.iterdir()}, index.read()
    assert len(before[0]) == 2
    hub.put("a/b", bad := file.replace("00001", "00002"), b"<html>")
    with pytest.raises(localspec.LocalspecError, match=f"^a/b/{bad} is an HTML"):
        installer.install_published(model.name, "a/b", file, ignore)
    after = {each: each.read_bytes() for each in model.path.parent.iterdir()}, index.read()
    assert after == before


def test_a_file_that_was_only_touched_is_cleared_without_the_network(hub, publish):
    publish("tiny-Q8_0.gguf")
    os.utime(pulled("a/b").path, (1, 1))
    assert library.resolve("a/b").changed
    hub.requests.clear()
    pulled("a/b")
    assert (library.resolve("a/b").changed, hub.requests) == (False, [])


def test_the_projector_comes_and_goes_with_its_model(hub, publish, tmp_path, home):
    publish("fox-Q4_K_M.gguf", "owl-2b-Q4_K_M.gguf")
    for name in ("mmproj-owl-2b-f16", "mmproj-fox-F32", "mmproj-fox-f16"):
        hub.put("a/b", f"{name}.gguf", projector(tmp_path / "p.gguf"))
    assert projectors.find(localspec.pull("a/b", draft=False, projector=False).target) is None
    hub.faults["mmproj-fox-f16.gguf"] = [503] * 4
    assert projectors.find(pulled("a/b")) is None
    assert projectors.find(pulled("a/b")).name == "mmproj-fox-f16.gguf"
    removal.remove(removal.plan_removal("a/b"))
    assert list(home.rglob("*.gguf")) == []


@pytest.mark.parametrize(
    ("beside", "found"),
    [
        ({"mmproj-F32": 64, "mmproj-model-f16": 64, "fox-4b-Q8_0": 64}, "mmproj-model-f16"),
        ({"mmproj-F16": 96}, None),
        ({"mmproj-F16": 64, "owl-Q8_0": 64}, None),
        ({"mmproj-F16": 64, "owl-Q8_0": 96}, "mmproj-F16"),
        ({"mmproj-owl-4b-f16": 64}, None),
        ({"mmproj-owl-f16": 64, "Fox-4B.mmproj-Q8_0": 64, "owl-Q8_0": 64}, "Fox-4B.mmproj-Q8_0"),
    ],
)
def test_a_projector_beside_a_file_is_taken_only_if_it_is_for_that(tmp_path, beside, found):
    model = tiny.random_model(tmp_path / "fox-4b-Q4_K_M.gguf")
    for name, width in beside.items():
        write = projector if "mmproj" in name else tiny.random_model
        write(tmp_path / f"{name}.gguf", width=width)
    expected = found and tmp_path / f"{found}.gguf"
    assert projectors.find(library.resolve(model)) == expected
    import_path(tmp_path, "q8_0", ignore, quantise)
    assert projectors.find(library.resolve("fox-4b-q4_k_m")) == expected


def test_a_projector_is_found_above_a_repos_folders(tmp_path):
    repo = tmp_path / "user/.lmstudio/models/a/b"
    path = projector(repo / "mmproj-F16.gguf")
    (repo / "Q8_0").mkdir()
    tiny.random_model(repo / "Q8_0/fox-Q8_0.gguf")
    assert projectors.find(library.resolve("a/b:q8_0")) == path


def test_an_embedding_model_is_pulled_and_listed_and_drafts_for_nobody(hub, files, tmp_path):
    path = tiny.random_model(tmp_path / "e.gguf", layers=1, metadata={"llama.pooling_type": 1})
    hub.put("a/b", "e-Q8_0.gguf", path)
    pair = localspec.pull("a/b")
    assert (library.resolve("a/b"), pair.draft) == (pair.target, None)
    assert library.scan().embedders == [pair.target]
    with pytest.raises(localspec.LocalspecError, match="an embedding model, which cannot draft"):
        localspec.load(files["target"], "a/b")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=30'}, 30),
        ({"RateLimit": '"api";r=0;t=300'}, 300),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "nan", "RateLimit": "soon"}, 0),
    ],
)
def test_a_rate_limit_is_waited_out(hub, publish, monkeypatch, headers, seconds):
    publish("tiny-Q8_0.gguf")
    hub.faults["tiny-Q8_0.gguf"], hub.refusal_headers = [429], headers
    slept, notes = [], []
    monkeypatch.setattr(time, "sleep", slept.append)
    localspec.pull("a/b", lambda progress: notes.append(progress.message), draft=False)
    assert (sum(slept), max(slept) <= 1) == (seconds, True)
    assert f"rate limit is reached; trying again in {seconds} s" in notes[0]


def test_a_listing_is_read_to_its_last_page_from_the_one_host(hub, publish):
    hub.page_size = 2
    publish("a-F16.gguf", "b-Q8_0.gguf", "c-Q2_K.gguf", "d-Q6_K.gguf", "e-Q4_K_M.gguf")
    assert holds(pulled("a/b"), hub, "e-Q4_K_M.gguf")
    assert {f"http://{headers['Host']}" for *_, headers in hub.requests} == {hub.url}


@pytest.mark.parametrize(
    ("fault", "told", "requests"),
    [
        (429, "rate limit", 4),
        (503, "answered 503", 4),
        ("stall", "connection failed", 4),
        (b"<html>", "no list of files", 1),
        (b'{"error": 1}', "no list of files", 1),
    ],
)
def test_a_failing_listing_is_given_up(hub, publish, monkeypatch, fault, told, requests):
    publish("tiny-Q8_0.gguf")
    hub.faults["tree"] = [fault] * 50
    if fault == "stall":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with pytest.raises(localspec.DownloadError, match=told):
        pulled("a/b")
    assert wait_until(lambda: len(hub.requests) >= requests)
    assert len(hub.requests) == requests


@pytest.mark.parametrize("name", ["a/b", "smollm2:360m-q8_0"])
@pytest.mark.parametrize(
    ("status", "said", "told"),
    [
        (402, "You used 9 of 9 TB.", "allowance.*9 of 9 TB"),
        (401, "Invalid credentials in Authorization header", "your token.*credentials.*HF_TOKEN"),
    ],
)
def test_a_refusal_of_the_account_ends_the_pull(hub, monkeypatch, name, status, said, told):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.refusal = status, {"X-Error-Message": said}
    with pytest.raises(localspec.DownloadError, match=told) as raised:
        pulled(name)
    assert len(hub.requests) == 1
    assert "Check the name" not in str(raised.value)


def test_the_hubs_reason_for_a_403_is_quoted(hub):
    hub.refusal = 403, {"X-Error-Message": "Access to this resource is disabled."}
    with pytest.raises(localspec.DownloadError, match=r"403: Access to .* is disabled\)\.$"):
        pulled("a/b")


@pytest.fixture
def held_open(monkeypatch):
    """For each file's name, how often it will refuse to be replaced or deleted, as on Windows."""

    def refusing(action):
        def act(*paths, **options):
            if counts.get(name := paths[-1].name):
                counts[name] -= 1
                error = PermissionError(13, "The file is in use", str(paths[-1]))
                error.winerror = 32
                raise error
            return action(*paths, **options)

        return act

    counts = {}
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    for method in ("replace", "unlink"):
        monkeypatch.setattr(Path, method, refusing(getattr(Path, method)))
    return counts


def test_files_that_are_open_for_a_moment_are_waited_for(publish, held_open):
    publish("tiny-Q8_0.gguf")
    held_open |= {"tiny-Q8_0.gguf": 3, "library.json": 3}
    path = pulled("a/b").path
    assert not any(held_open.values())
    held_open["tiny-Q8_0.gguf"] = 3
    removal.remove(removal.plan_removal("a/b"))
    assert (path.exists(), index.read()) == (False, {})


def test_removing_with_a_loaded_draft_records_what_went(hub, files, tmp_path, held_open):
    target, draft = catalog.find("qwen3:14b")[0], catalog.find("qwen3:0.6b-q4_0")[0]
    hub.put(target.repo, target.file, tiny.random_model(tmp_path / "big.gguf", layers=8))
    hub.put(draft.repo, draft.file, files["good"])
    localspec.pull(target.name)
    held_open[draft.file] = 1000
    with pytest.raises(localspec.LocalspecError, match=f"close it first.*rm {draft.name}"):
        removal.remove(removal.plan_removal(target.name))
    assert (list(index.read()), library.scan().broken) == ([draft.name], [])


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ALL_PROXY", "socks://me:secret@{host}"),
        ("https_proxy", "ftp://{host}"),
        ("HTTP_PROXY", "http://{host}x"),
        ("SSL_CERT_FILE", "missing.pem"),
        ("HF_TOKEN", "hf_secret…"),
    ],
)
def test_a_setting_that_the_client_cannot_use_is_named(hub, publish, monkeypatch, variable, value):
    publish("tiny-Q8_0.gguf")
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, value.format(host=hub.url.removeprefix("http://")))
    huggingface_hub.close_session()
    try:
        with pytest.raises(localspec.DownloadError, match=f"(?i){variable}") as raised:
            pulled("a/b")
    finally:
        huggingface_hub.close_session()
    assert "secret" not in str(raised.value)


@pytest.mark.slow
def test_a_pull_asks_for_nothing_but_its_repo(hub, publish):
    publish("tiny-Q8_0.gguf")
    assert localspec_command("pull", "a/b", "--no-draft").returncode == 0
    assert [path for _, path, _ in hub.requests if "/a/b/" not in path] == []
