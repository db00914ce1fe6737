"""A GPU back end against the CPU: `make test-gpu` on a card, and `make test-vulkan` without."""

import numpy as np
import pytest

from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.generated import weights
from tests.support.gpu import ROUNDING, assert_greedy, model_file, on_cpu, on_gpu
from tests.support.rescoring import score
from tests.support.sequences import target_sequence
from tests.support.texts import finished, noise

pytestmark = pytest.mark.gpu
PROMPT = noise(70)
# An architecture, how it is loaded, and what `device` must then say.
PLACES = {
    "all layers": ("llama", {}, ""),
    "some layers": ("llama", {"gpu_layers": 3}, "CPU 2/5"),
    "no flash attention": ("llama", {"flash_attention": False}, ""),
    "a sliding window": ("gemma3", {}, ""),
    "experts": ("qwen3moe", {}, ""),
    "experts on the CPU": ("qwen3moe", {"cpu_experts": "all"}, "experts of 4/4 layers on the CPU"),
    "some experts on the CPU": ("qwen3moe", {"cpu_experts": 2}, "experts of 2/4 layers on the CPU"),
}
places = pytest.mark.parametrize(("kind", "options", "where"), PLACES.values(), ids=PLACES)


def best_logits(model):
    """After each of 45 tokens, which come in one pass of 40 rows and one of 5."""
    rows = score(target_sequence(model), model.tokenize(PROMPT), model.tokenize(noise(45, 1)))
    return np.array([logits for _, logits in rows])


@places
def test_logits_are_the_cpus(tmp_path, kind, options, where):
    target = model_file(tmp_path / "target.gguf", kind)
    with on_gpu(target, **options) as model, on_cpu(target) as reference:
        assert where in model.device if where else "CPU" not in model.device
        assert np.abs(best_logits(model) - best_logits(reference)).max() < ROUNDING


@pytest.mark.parametrize(
    "options",
    [{}, {"gpu_layers": 2}, {"kv_type": "q8_0"}],
    ids=["all layers", "some layers", "a quantised cache"],
)
def test_a_quantised_models_logits_are_the_cpus(tmp_path, options):
    shape = weights.ModelShape(
        "qwen3", 2, 256, 512, heads=4, kv_heads=2, vocabulary=1024, tied=False
    )
    target = weights.write(tmp_path / "target.gguf", shape)
    with on_gpu(target, context=512, **options) as model, on_cpu(target, context=512) as reference:
        # Its logits spread by only 1, but the CPU rounds the inputs of each product to 8 bits.
        assert np.abs(best_logits(model) - best_logits(reference)).max() < ROUNDING


@places
def test_trees_and_chains_are_the_targets_own(tmp_path, monkeypatch, kind, options, where):
    target = model_file(tmp_path / "target.gguf", kind)
    draft = model_file(tmp_path / "draft.gguf", kind, noise=0.3)
    run, trees = LlamaContext.run, []

    def watched(context, parts):
        trees.extend(part.parents for part in parts)
        return run(context, parts)

    monkeypatch.setattr(LlamaContext, "run", watched)
    with on_gpu(target, draft, **options) as model:
        replies = {
            prompt: finished(model.complete(prompt, temperature=0, max_tokens=32, speculation=mode))
            for prompt, mode in ((noise(20, 1), "off"), (noise(40, 2), 4), (PROMPT, "auto"))
        }
    assert all(reply.stats.accepted > 8 for reply in list(replies.values())[1:])
    assert any(len(set(parents)) < len(parents) for parents in trees), "no tree had a branch"
    assert_greedy(target, replies)


def test_a_draft_on_the_cpu_serves_a_target_on_the_gpu(tmp_path):
    target = model_file(tmp_path / "target.gguf")
    draft = model_file(tmp_path / "draft.gguf", noise=0.3)
    with on_gpu(target, draft, draft_gpu_layers=0) as model:
        assert engine_of(model).plan.drafts[0].where == "CPU"
        reply = finished(model.complete(PROMPT, temperature=0, max_tokens=32))
    assert reply.stats.accepted > 8
    assert_greedy(target, {PROMPT: reply})
