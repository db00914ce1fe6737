"""Several texts in a GPU's memory: at once, and kept from one request to the next."""

import pytest

from tests.support.gpu import assert_greedy, model_file, on_gpu
from tests.support.texts import finished, noise

pytestmark = pytest.mark.gpu
GREEDY = {"temperature": 0, "max_tokens": 16}
layers = pytest.mark.parametrize("layers", ["all", 3], ids=["all layers", "some layers"])


@layers
def test_replies_that_share_passes_are_each_the_targets_own(tmp_path, together, layers):
    target = model_file(tmp_path / "target.gguf")
    draft = model_file(tmp_path / "draft.gguf", noise=0.3)
    prompts = [noise(10, 1), noise(30, 2), noise(50) + noise(5, 3), noise(50) + noise(9, 4)]
    with on_gpu(target, draft, gpu_layers=layers) as model:
        replies = {prompt: model.complete(prompt, **GREEDY) for prompt in prompts}
        passes = together(model, list(replies.values()))
    assert max(sum(len(part.parents) > 1 for part in parts) for parts in passes) == 4
    assert_greedy(target, replies)


@layers
@pytest.mark.parametrize("context", [2048, 512], ids=["in the context", "in main memory"])
def test_cached_prompts_are_not_prefilled_again(tmp_path, context, layers):
    target, replies = model_file(tmp_path / "target.gguf"), {}
    with on_gpu(target, context=context, gpu_layers=layers) as model:
        for turn, seed in enumerate((1, 2, 1, 2)):
            prompt = noise(300, seed) + noise(8, 10 + turn)
            replies[prompt] = finished(model.complete(prompt, **GREEDY))
    assert [reply.stats.cached_tokens >= 300 for reply in replies.values()] == [0, 0, 1, 1]
    assert_greedy(target, replies)


def test_a_prompt_comes_back_from_the_disk(tmp_path):
    target, replies = model_file(tmp_path / "target.gguf"), {}
    for prompt in (noise(300) + "1", noise(300) + "2"):
        with on_gpu(target, disk_cache=100) as model:
            replies[prompt] = finished(model.complete(prompt, **GREEDY))
    assert [reply.stats.cached_tokens for reply in replies.values()] == [0, 300]
    assert_greedy(target, replies)


@pytest.mark.parametrize("kind", ["gemma3", "qwen35"])
def test_a_model_that_cannot_be_cut_goes_back_to_a_checkpoint(tmp_path, kind):
    target = model_file(tmp_path / "target.gguf", kind)
    draft = model_file(tmp_path / "draft.gguf", kind, noise=0.3)
    prompts = [noise(200) + noise(30, seed) for seed in (1, 2)]
    with on_gpu(target, draft) as model:
        replies = {prompt: finished(model.complete(prompt, **GREEDY)) for prompt in prompts}
    assert replies[prompts[1]].stats.cached_tokens > 100
    assert_greedy(target, replies)
