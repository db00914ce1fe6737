"""MiniCPM-V and Hunyuan are told each image's index, as llama.cpp's own helper tells them."""

import pytest

from tests.support import tiny, vision
from tests.support.texts import finished
from tests.support.vision import picture


@pytest.mark.parametrize("kind", ["minicpm", "hunyuan"])
def test_each_image_has_its_index(load, tmp_path, kind):
    tokens = tiny.vocabulary((mark, 3) for mark in vision.MINICPM_MARKS)
    # Hunyuan's index is the fourth of a cell's positions.
    sections = {"qwen2vl.rope.dimension_sections": [1, 0, 0, 7]}
    architecture = "qwen2vl" if kind == "hunyuan" else "llama"
    path = tiny.random_model(
        tmp_path / "m.gguf", architecture, tokens=tokens, metadata=sections, context=2048
    )
    model = load(path, projector=vision.write_projector(tmp_path / "projector.gguf", kind))
    one, other = picture(1), picture(2, (160, 96))
    for images in ([one, other, one], [other, one]):
        reply = finished(model.chat("Hi", images=images, temperature=0, max_tokens=8, logprobs=0))
        prompt = f"<|im_start|>user\n{'@' * len(images)}Hi<|im_end|>\n<|im_start|>assistant\n"
        said = [(entry.token, entry.logprob) for entry in reply.logprobs]
        assert said == vision.reference(model, prompt, images, 8)
