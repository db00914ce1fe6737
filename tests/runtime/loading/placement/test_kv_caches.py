"""The caches that placement chooses, in real contexts."""

import re

import numpy as np
import pytest

import localspec
from localspec.api import entry
from localspec.api.model import engine_of
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.interrupt import Interrupt
from localspec.loading import hardware, loader
from localspec.loading.load_plan import LoadPlan
from localspec.options import load_options
from tests.support import tiny
from tests.support.planning import EXACT
from tests.support.sequences import target_sequence

PROMPT = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 600)))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Five layers with a window of 32 tokens and one without, and a draft that is often wrong."""
    folder, shape = tmp_path_factory.mktemp("gemma"), {"layers": 6, "context": 4096}
    return [
        tiny.random_model(folder / f"{noise}.gguf", "gemma3", noise=noise, **shape)
        for noise in (0, 0.5)
    ]


@pytest.fixture
def squeezed(load, monkeypatch):
    """Loads on a machine with a little less memory than the roomiest plan would take."""

    def load_squeezed(path, draft=None, short=100_000, **options):
        roomy = LoadPlan.of(path, draft, load_options(EXACT | options)).placed().placement
        with monkeypatch.context() as patch, native.logged() as log:
            patch.setattr(hardware, "total_memory", lambda: int((roomy.host - short) / 0.9))
            # The log is collected by thread.
            patch.setattr(entry, "run_interruptible", lambda work: work(Interrupt()))
            model = load(path, draft, **options)
        return model, "".join(log)

    return load_squeezed


def finished(reply):
    reply.text()
    return reply


def test_a_window_sized_cache_has_the_planned_size_and_the_logits_of_a_whole_one(
    load, squeezed, gemma
):
    model, log = squeezed(gemma[0])
    assert re.findall(r" SWA KV cache, size = (\d+)", log)[-1] == "256"
    made = sum(map(float, re.findall(r"KV buffer size = +([\d.]+)", log)[-2:])) * 2**20
    planned = engine_of(model).plan.target.memory_request.estimate.cache_bytes
    assert planned == pytest.approx(made, rel=0.01)

    text, logits = model.tokenize(PROMPT), []
    for sequence in (target_sequence(model), target_sequence(load(gemma[0]))):
        sequence.feed(text[:100], 0)
        sequence.checkpoint(lasting=True)
        sequence.feed(text[100:], 0)
        for length in (595, 150, 50):
            logits.append(sequence.feed([*sequence.truncate(length), 40])[0].copy())
            assert sequence.tokens == [*text[:length], 40]
    np.testing.assert_allclose(logits[:3], logits[3:], atol=1e-3)


@pytest.mark.parametrize("speculation", ["auto", 4])
def test_rejection_and_regeneration_are_exact_in_a_window_sized_cache(
    load, squeezed, gemma, speculation
):
    # So much is lacking that no smaller cache for the draft makes up for it.
    model, _ = squeezed(*gemma, short=10_000_000)
    assert engine_of(model).plan.target.settings.windowed
    options = {"max_tokens": 100, "seed": 3}
    plain = finished(load(gemma[0]).complete(PROMPT, speculation="off", **options))
    for cached in (0, len(PROMPT) - 12):
        reply = finished(model.complete(PROMPT, speculation=speculation, **options))
        assert (reply.tokens, reply.stats.cached_tokens) == (plain.tokens, cached)
        assert 0 < reply.stats.accepted < reply.stats.drafted


def test_an_idle_sequence_goes_on_after_another_has_taken_all_but_its_window(load, squeezed, gemma):
    model = squeezed(gemma[0])[0]
    text, idle = model.tokenize(PROMPT), target_sequence(model)
    idle.feed(text[:100], 0)
    engine_of(model).target.sequences[1].feed(text, 0)
    assert idle.truncate(100) == []
    expected = target_sequence(load(gemma[0])).feed(text[:101])
    np.testing.assert_allclose(idle.feed(text[100:101]), expected, atol=1e-3)


@pytest.mark.parametrize("windowed_first", [True, False])
def test_a_cached_prompt_passes_between_the_kinds_of_kv_cache(
    load, squeezed, gemma, windowed_first
):
    options = {"kernels": "off", "disk_cache": 99}
    loads = [lambda: squeezed(gemma[0], **options)[0], lambda: load(gemma[0], **options)]
    replies = []
    for opened in loads if windowed_first else loads[::-1]:
        with opened() as model:
            replies.append(finished(model.complete(PROMPT, max_tokens=40, seed=3)))
    assert replies[1].stats.cached_tokens >= 512
    assert replies[1].tokens == replies[0].tokens


def test_sequences_can_take_turns_in_a_window_sized_cache(load, squeezed, gemma):
    model, whole, options = squeezed(gemma[0])[0], load(gemma[0]), {"max_tokens": 40, "seed": 3}
    prompts = [PROMPT[start : start + 300] for start in range(0, 250, 50)]
    replies = [model.complete(prompt, **options) for prompt in prompts]
    streams = [iter(reply) for reply in replies]
    while streams:
        streams = [stream for stream in streams if next(stream, None) is not None]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.tokens == finished(whole.complete(prompt, **options)).tokens


@pytest.mark.parametrize("kind", ["llama", "qwen35", "mamba"])
def test_the_cache_and_buffers_of_a_chosen_size_are_as_planned(load, tmp_path, monkeypatch, kind):
    path = tiny.random_model(tmp_path / "m.gguf", kind, context=40_000)
    monkeypatch.setattr(entry, "run_interruptible", lambda work: work(Interrupt()))
    with native.logged() as log:
        planned = engine_of(load(path, gpu_layers=0)).plan.target.memory_request.estimate
    real = "".join(log).rpartition("constructing llama_context")[2]
    for names, size in (("KV|RS", planned.cache_bytes), ("compute|output", planned.compute)):
        made = re.findall(rf"(?:{names}) buffer size = +([\d.]+)", real)
        # The log has hundredths of a MiB.
        assert size / 2**20 == pytest.approx(sum(map(float, made)), rel=0.03, abs=0.006)


def test_a_kv_cache_is_quantised_only_to_fit_and_with_a_notice(load, squeezed, tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", head=64, context=4096)
    options = {"kv_type": "auto", "flash_attention": None}
    assert engine_of(load(path, **options)).plan.target.settings.kv_type == "f16"
    model, log = squeezed(path, **options)
    assert re.findall(r"K \((\w+)\)", log)[-1] == "q8_0"
    assert "as q8_0" in finished(model.complete("x", max_tokens=2)).notices[0]
    with pytest.raises(localspec.LoadError, match="needs"):
        squeezed(path, kv_type="auto", flash_attention=False)


@pytest.mark.parametrize("options", [{}, {"context": None}, {"context": "auto"}], ids=str)
def test_the_context_follows_the_memory_up_to_the_models_limit(tmp_path, monkeypatch, options):
    path = tiny.random_model(tmp_path / "m.gguf", layers=1, context=10_000)
    with localspec.load(path, **options) as model:
        assert model.context == 10_000
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000)
    with localspec.load(path, gpu_layers=0, **options) as model:
        assert model.context == 4096


def test_a_long_prompt_is_answered_with_no_options(tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", layers=1, head=64, context=40_960)
    with localspec.load(path) as model:
        reply = finished(model.complete(10 * PROMPT, max_tokens=2))
    assert (reply.stats.prompt_tokens, len(reply.tokens)) == (6000, 2)


def test_a_failed_allocation_gives_up_the_longer_context(tmp_path, monkeypatch):
    def short_of_memory(weights, settings):
        if settings.size > 4096:
            raise localspec.LoadError("out of memory")
        return real(weights, settings)

    real = loader.LlamaContext
    monkeypatch.setattr(loader, "LlamaContext", short_of_memory)
    with localspec.load(tiny.random_model(tmp_path / "m.gguf", context=9000), None) as model:
        assert "context of 4,096 tokens" in engine_of(model).notices[0]


def test_flash_attention_follows_where_the_model_lands(files, monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [Device("GPU0", "a full card", 1 << 29, 4 << 30)])
    with localspec.load(files["target"], None, kernels="off") as model:
        assert (model.device, engine_of(model).target.flash_attention) == ("CPU", False)
    unplaced = LoadPlan.of(files["target"], None, load_options({"gpu_reserve": 100}))
    assert unplaced.placed().target.where == "GPU0"
