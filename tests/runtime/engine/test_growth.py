"""An automatic context grows when a request needs it to, and loses nothing by that."""

import os
import threading

import numpy as np
import pytest

import localspec
from localspec.api.internal import grow_context, prefill
from localspec.api.model import engine_of
from localspec.api.model_details import details_of
from localspec.backend.context.embedding import EmbeddingContext
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import devices
from localspec.backend.model.llama_model import LlamaModel
from localspec.loading import hardware, loader
from localspec.loading.placement import cost_model
from localspec.server.estimates import expected_context
from localspec_registry import library, pairing
from tests.runtime.loading.test_adapters import write_adapter
from tests.support import rules, tiny, vision
from tests.support.gpu import ROUNDING
from tests.support.growing import least_memory, limit_devices, limit_main_memory, planned, size_of
from tests.support.planning import EXACT, as_on_a_gpu
from tests.support.processes import worker
from tests.support.rescoring import worst_shortfall
from tests.support.sequences import longest_sequence, target_sequence
from tests.support.systems import changes_a_loaded_file
from tests.support.texts import finished, noise

pytestmark = pytest.mark.usefixtures("small_start")
BRIEF = {"max_tokens": 12, "seed": 1}
ROUNDABLE = {"kv_type": "auto", "flash_attention": None}
# A reply of letters is the same tokens when it is sent back as history.
LETTERS = {tiny.byte_token(letter): 100 for letter in "abcdefghijklmnopqrstuvwxyz"}


@pytest.mark.slow
def test_a_chat_grows_to_the_trained_length_with_no_option(tmp_path, monkeypatch, prefilled):
    """On our kernels, from the usual first size. The fixed context must give the same text."""
    monkeypatch.setattr("localspec.loading.load_plan.CONTEXTS", (4096,))
    path = tiny.random_model(tmp_path / "m.gguf", layers=1, head=64, context=32768, dtype="f2")
    questions = [noise(length, seed) for seed, length in enumerate((4030, 3000, 9300, 8000, 7900))]

    def chat(**options):
        with localspec.load(path, None, threads=1, **options) as model:
            assert model.context == 32768
            talk = model.conversation(max_tokens=60, seed=1, logit_bias=LETTERS)
            for question in questions:
                reply = finished(talk.send(question))
                assert (reply.dropped, len(reply.tokens)) == (0, 60)
                yield reply.tokens, size_of(model), reply.stats

    tokens, sizes, stats = zip(*chat(), strict=True)
    assert sizes == (8192, 8192, 20480, 32768, 32768)
    assert stats[-1].prompt_tokens > 32500
    assert sum(prefilled) <= stats[-1].prompt_tokens - 4 * 59
    assert tokens == tuple(each[0] for each in chat(context=32768))


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35", "mamba"])
def test_a_reply_goes_on_through_growth(load, fresh, roomy, prefilled, kind):
    model = load(roomy[kind], roomy[kind])
    assert (size_of(model), model.context) == (256, 4096)
    options = {"max_tokens": 400, "seed": 1}
    reply = finished(model.complete(noise(200), speculation=3, **options))
    assert (size_of(model), reply.finish_reason) == (640, "length")
    assert sum(prefilled) <= 200
    assert reply.tokens == fresh(roomy[kind], noise(200), context=4096, **options)
    if kind != "mamba":
        assert reply.notices == []
        assert (engine_of(model).drafts[0].context.size, reply.stats.accepted > 280) == (640, True)


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_running_replies_and_cached_prompts_are_kept(load, tmp_path, prefilled, on_a_gpu):
    """On our kernels, whose attention lets idle texts stay and gives the same bits in any batch."""
    path = tiny.random_model(tmp_path / "m.gguf", head=64, context=4096, dtype="f2")
    with as_on_a_gpu() if on_a_gpu else pytest.MonkeyPatch.context():
        model = load(path, path, **ROUNDABLE)
    start = noise(100)
    finished(model.complete(start + noise(30, 1), **BRIEF))
    prompts, options = [start + noise(20, seed) for seed in (2, 3)], {"max_tokens": 60, "seed": 1}
    running = [model.complete(prompt, speculation="off", **options) for prompt in prompts]
    for reply in running:
        next(iter(reply))
    before = engine_of(model).pipeline.cache_managers[0].cells_in_use
    grow_context(model, 1000)
    assert before <= engine_of(model).pipeline.cache_managers[0].cells_in_use < 250, (
        "they share cells"
    )
    prefilled.clear()
    again = finished(model.complete(start + noise(30, 1), **BRIEF))
    tokens = [finished(reply).tokens for reply in running]
    assert (size_of(model), again.stats.cached_tokens, prefilled) == (1024, 129, [])
    fixed = load(path, context=1024, **ROUNDABLE)
    assert tokens == [finished(fixed.complete(prompt, **options)).tokens for prompt in prompts]
    assert again.tokens == finished(fixed.complete(start + noise(30, 1), **BRIEF)).tokens


def test_a_prompt_in_main_memory_and_its_salt_are_kept(load, roomy):
    model = load(roomy["llama"])
    for seed, salt in ((1, "a"), (2, "b")):
        finished(model.complete(noise(200, seed), cache_salt=salt, **BRIEF))
    grow_context(model, 2000)

    def cached(seed, salt):
        return finished(model.complete(noise(200, seed), cache_salt=salt, **BRIEF)).stats

    asked = ((2, "a"), (2, "b"), (1, "b"), (1, "a"))
    assert [cached(*each).cached_tokens for each in asked] == [0, 199, 0, 199]


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash", "eagle3"])
def test_a_head_keeps_its_cache(load, tmp_path, kind):
    target, head = rules.pair(tmp_path, kind)
    options = {"temperature": 0, "max_tokens": 120, "speculation": 3}

    def replies(**loading):
        model = load(target, head or "built-in", flash_attention=True, **loading)
        finished(model.complete(rules.text(0, 100) + rules.text(7, 30), **BRIEF))
        reply = finished(model.complete(rules.text(0, 200), **options))
        engine = engine_of(model)
        head_state = longest_sequence(engine.target).head_state
        cache = head_state._memory.seq_pos_min(head_state.seq_id) if kind != "assistant" else 0
        return reply.text(), reply.stats.accepted >= 85, cache, size_of(model)

    assert replies() == replies(context=512) == (rules.text(200, 120), True, 0, 512)


def test_a_named_context_stays(load, roomy):
    model = load(roomy["llama"], context=300)
    grow_context(model, 2000)
    with pytest.raises(localspec.ContextError, match=r"length is 300 tokens.* context auto"):
        model.complete(noise(300))
    reply = finished(model.complete(noise(290), seed=1))
    assert (len(reply.tokens), size_of(model), model.context) == (10, 300, 300)


def test_it_stops_at_the_trained_length(load, files):
    model = load(files["target"])
    with pytest.raises(localspec.ContextError, match=r"length is 512 tokens.* 600 tokens"):
        model.complete(noise(600))
    assert size_of(model) == 256
    reply = finished(model.complete(noise(250), seed=1))
    assert (len(reply.tokens), reply.finish_reason, reply.notices[1:]) == (262, "length", [])


def test_it_stops_where_memory_does(load, roomy, monkeypatch):
    model = load(roomy["llama"])
    limit_main_memory(monkeypatch, model, planned(roomy["llama"], context=700, **EXACT).host - 1)
    limit = model.context
    assert 256 < limit <= 768
    with pytest.raises(localspec.ContextError, match="free some memory") as raised:
        model.complete(noise(limit))
    assert raised.value.context == limit
    reply = finished(model.complete(noise(200), seed=1))
    assert (reply.finish_reason, size_of(model)) == ("length", limit)
    assert len(reply.tokens) >= limit - 200
    assert f"beyond {limit} tokens" in reply.notices[-1]
    monkeypatch.setattr(hardware, "available_memory", lambda: 1 << 34)
    assert finished(model.complete(noise(3000), **BRIEF)).stats.prompt_tokens == 3000


def test_memory_that_goes_after_a_request_was_taken(load, roomy, monkeypatch):
    model = load(roomy["llama"])
    long, short = (model.complete(noise(length), **BRIEF) for length in (3000, 100))
    monkeypatch.setattr(hardware, "available_memory", lambda: 0)
    with pytest.raises(localspec.ContextError, match=r"length is 256 tokens.* 3000 tokens"):
        long.text()
    assert len(finished(short).tokens) == 12


def test_without_room_for_a_copy_the_sequence_is_prefilled_again(load, fresh, roomy, monkeypatch):
    model, options = load(roomy["llama"]), {"max_tokens": 100, "seed": 1}
    limit_main_memory(monkeypatch, model, least_memory(model, 320))
    reply = finished(model.complete(noise(200), **options))
    assert "prefilled again" in reply.notices[-1]
    assert reply.tokens == fresh(roomy["llama"], noise(200), context=512, **options)


@pytest.mark.parametrize("kernels", ["auto", "off"], ids=["rows", "transposed"])
@pytest.mark.parametrize(
    ("kind", "head"), [("llama", 64), ("llama", 128), ("gemma3", 64), ("qwen35", 64)]
)
def test_the_cache_is_rounded_in_place(load, tmp_path, monkeypatch, kind, head, kernels):
    shape = {"head": head, "width": 128, "layers": 6, "context": 4096}
    if kind == "qwen35":
        shape["metadata"] = {"qwen35.rope.dimension_sections": [12, 10, 10, 0]}
    path, options = tiny.random_model(tmp_path / "m.gguf", kind, **shape), {"kernels": kernels}
    model = load(path, **ROUNDABLE | options)
    finished(model.complete(noise(200), **BRIEF))
    limit_main_memory(monkeypatch, model, least_memory(model, 4096) + 1_000_000)
    if kind == "gemma3":  # Windows alone would do.
        monkeypatch.setattr("localspec.loading.placement.cost_model._WITHOUT_TREES", 2)
    grow_context(model, 4096)
    assert engine_of(model).target.settings.kv_type == "q8_0"

    sequence, text = longest_sequence(engine_of(model).target), model.tokenize(noise(200))
    assert len(sequence.tokens) == 211
    assert len(sequence.truncate(195)) <= 7, "it goes back to a checkpoint at most"
    ours = sequence.feed(text[len(sequence.tokens) :])[0].copy()
    reply = finished(model.complete(noise(200), **BRIEF))
    assert "grown to 4,096 tokens. To fit" in reply.notices[-1]
    assert "as q8_0" in reply.notices[-1]
    exact = target_sequence(load(path)).feed(text)[0]
    assert np.abs(ours - exact).max() < 0.03 * np.abs(exact).max()


def test_a_cache_becomes_window_sized(load, fresh, tmp_path, monkeypatch, prefilled):
    path = tiny.random_model(tmp_path / "m.gguf", "gemma3", layers=6, context=4096)
    model, options = load(path), {"max_tokens": 300, "seed": 1}
    reply = model.complete(noise(200), **options)
    next(iter(reply))
    limit_main_memory(monkeypatch, model, planned(path, context=4096, **EXACT).host - 3_000_000)
    grow_context(model, 4096)
    assert engine_of(model).target.settings.windowed
    assert (finished(reply).notices[1:], sum(prefilled)) == ([], 200)
    assert reply.tokens == fresh(path, noise(200), context=512, **options)


def test_long_rope_prefills_again_only_where_its_keys_change(load, fresh, tmp_path):
    path = tiny.long_rope_model(tmp_path / "m.gguf", original_context=512)
    model, lengths = load(path), (200, 260, 600, 1100)
    replies = [finished(model.complete(noise(length), **BRIEF)) for length in lengths]
    assert [reply.stats.cached_tokens > 0 for reply in replies] == [False, True, False, True]
    assert replies[-1].tokens == fresh(path, noise(1100), context=4096, **BRIEF)


def test_a_failed_allocation_leaves_the_model_as_it_was(load, fresh, roomy, monkeypatch):
    def short_of_memory(weights, settings):
        if settings.size > 512:
            raise localspec.LoadError("out of memory")
        return LlamaContext(weights, settings)

    model, options = load(roomy["llama"]), {"max_tokens": 40, "seed": 1}
    running = model.complete(noise(100), **options)
    next(iter(running))
    monkeypatch.setattr(loader, "LlamaContext", short_of_memory)
    with pytest.raises(localspec.ContextError):
        model.complete(noise(1000), **BRIEF).text()
    assert model.context < 1000
    assert finished(running).tokens == fresh(roomy["llama"], noise(100), **options)


def test_when_no_context_can_be_made_again_every_use_says_so(load, roomy, monkeypatch):
    def no_memory(weights, settings):
        raise localspec.LoadError("out of memory")

    model = load(roomy["llama"])
    monkeypatch.setattr(loader, "LlamaContext", no_memory)
    for use in (
        lambda: model.complete(noise(1000)).text(),
        lambda: model.complete("x").text(),
        lambda: model.embed("x"),
    ):
        with pytest.raises(localspec.LoadError, match=r"Load the model again\. out of memory"):
            use()


@changes_a_loaded_file
def test_it_grows_after_its_files_have_gone(load, tmp_path):
    target, head = rules.pair(tmp_path, "eagle3")
    model = load(target, head)
    for path in (target, head):
        os.remove(path)
    assert model.complete(rules.text(0, 300), temperature=0, max_tokens=9).text() == rules.text(
        300, 9
    )


def test_reading_ahead_grows_it_too(load, roomy):
    model = load(roomy["llama"])
    finished(prefill(model, noise(600)))
    assert finished(model.chat(noise(600), **BRIEF)).stats.cached_tokens > 600


def test_what_it_occupies_follows(load, roomy):
    model = load(roomy["llama"])
    before = details_of(model).host
    grow_context(model, 10**9)
    assert details_of(model).host == pytest.approx(
        planned(roomy["llama"], context=4096, **EXACT).host, rel=0.01
    )
    assert details_of(model).host > 2 * before


@pytest.mark.parametrize(("memory", "expected"), [(64e9, 131072), (1.13e9, 57344), (0, 4096)])
def test_the_context_of_a_model_that_is_not_loaded(tmp_path, monkeypatch, memory, expected):
    """A token takes 256 numbers of 34/32 bytes, and 16.6 MB are left of the second machine."""
    file = library.resolve(tiny.random_model(tmp_path / "m.gguf", context=131072), library.scan())
    monkeypatch.setattr(hardware, "total_memory", lambda: memory)
    assert (expected_context(file, {}), expected_context(file, {"context": 77})) == (expected, 77)


@pytest.fixture(params=["worker", pytest.param("GPU", marks=pytest.mark.gpu)])
def crowded(request, load, monkeypatch):
    """Loads a model whose layers just fit on a device with the first context."""

    def load_crowded(path, draft=None, **options):
        options |= place
        taken = planned(path, draft, **EXACT | options).on_devices().total()
        limit_devices(monkeypatch, taken + 50_000)
        model = load(path, draft, **options)
        assert "CPU" not in model.device
        return model

    if request.param == "GPU":
        place = {}
        yield load_crowded
    else:
        with worker() as address:
            place = {"rpc": [address]}
            yield load_crowded


def test_layers_leave_the_device_and_the_reply_goes_on(crowded, load, tmp_path, prefilled):
    path, adapter = tiny.random_model(tmp_path / "m.gguf", layers=4, context=4096), tmp_path / "a"
    write_adapter(adapter)
    options = {"max_tokens": 150, "temperature": 0}
    on_cpu = load(path, lora=adapter, gpu_layers=0, context=512)
    model = crowded(path, lora=adapter)
    vector = model.embed("Some text")
    prefilled.clear()
    reply = finished(model.complete(noise(200), **options))
    assert "CPU" in model.device
    assert "of 5 layers" in reply.notices[-1]
    assert (len(reply.tokens), sum(prefilled)) == (150, 200)
    # A GPU rounds otherwise, which may turn a near tie.
    allowed = ROUNDING if devices.gpus() else 1e-3
    assert worst_shortfall(on_cpu, on_cpu.tokenize(noise(200)), reply.tokens) < allowed
    assert model.detokenize(model.tokenize("né")) == "né"
    assert finished(model.chat("Hi", grammar='root ::= "yes"')).text() == "yes"
    np.testing.assert_allclose(model.embed("Some text"), vector, atol=1e-3)


def test_an_embedding_under_way_when_layers_move(crowded, tmp_path, monkeypatch):
    model = crowded(tiny.random_model(tmp_path / "m.gguf", layers=4, context=4096))
    expected, read, engine = model.embed(noise(200)), EmbeddingContext.embed, engine_of(model)

    def growing_meanwhile(context, tokens, start):
        if start == 64 and size_of(model) == 256:
            engine.thread.submit(lambda: engine._grow(1000, 1000))
        return read(context, tokens, start)

    monkeypatch.setattr(EmbeddingContext, "embed", growing_meanwhile)
    np.testing.assert_allclose(model.embed(noise(200)), expected, atol=1e-3)
    assert "CPU" in model.device


def test_images_before_and_after_layers_move(crowded, load, tmp_path):
    path = vision.write_model(tmp_path / "v", "qwen2vl", context=1024, layers=4)

    def replies(model):
        talk = model.conversation(temperature=0, max_tokens=8)
        asked = ((noise(20), 1), (noise(300), 2))
        return [finished(talk.send(text, images=[vision.picture(n)])).tokens for text, n in asked]

    expected, model = replies(load(path, context=1024, gpu_layers=0)), crowded(path)
    assert replies(model) == expected
    assert "CPU" in model.device


@changes_a_loaded_file
def test_layers_stay_if_the_file_has_been_replaced(crowded, tmp_path):
    model = crowded(path := tiny.random_model(tmp_path / "m.gguf", layers=4, context=4096))
    expected = finished(model.complete(noise(100), **BRIEF)).tokens
    os.replace(tiny.random_model(tmp_path / "other.gguf", layers=4, noise=1, context=4096), path)
    with pytest.raises(localspec.ContextError):
        model.complete(noise(1000)).text()
    assert finished(model.complete(noise(100), **BRIEF)).tokens == expected


def test_closing_stops_the_loading_of_weights(crowded, tmp_path, monkeypatch):
    model = crowded(tiny.random_model(tmp_path / "m.gguf", layers=4, context=4096))
    loading, real = threading.Event(), LlamaModel.__init__

    def slowly(weights, path, offload, kernels, threads, interrupt, **options):
        loading.set()
        while not interrupt.is_set():
            pass
        real(weights, path, offload, kernels, threads, interrupt, **options)

    monkeypatch.setattr(LlamaModel, "__init__", slowly)
    reply = model.complete(noise(1000))
    reply._processor.poll()
    assert loading.wait(60)
    model.close()
    with pytest.raises(localspec.ClosedError):
        reply.text()


def test_a_draft_makes_way_and_fixed_chains_go_on_without_it(load, fresh, roomy, monkeypatch):
    monkeypatch.setattr(pairing, "usable", lambda target, installed: [target])
    monkeypatch.setattr(cost_model, "_drafted", lambda passes, _: passes[0] / 2)
    model = load(roomy["llama"], "auto")
    assert model.drafts
    limit_main_memory(monkeypatch, model, least_memory(model, 4096))
    reply = finished(model.complete(noise(4000), speculation=3, **BRIEF))
    assert (model.drafts, "is left out" in reply.notices[-1]) == ([], True)
    again = finished(model.complete(noise(4000), speculation=3, **BRIEF))
    assert reply.tokens == again.tokens == fresh(roomy["llama"], noise(4000), context=4096, **BRIEF)
