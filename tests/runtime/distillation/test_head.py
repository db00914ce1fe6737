"""The trainer's graph is llama.cpp's."""

import numpy as np
import pytest

from localspec.api.model import engine_of
from localspec.backend.context.head import HeadBatch
from localspec_registry import library
from localspec_registry.convert import heads as conversion
from localspec_registry.progress import ignore
from tests.support import heads
from tests.support.architectures import TINY
from tests.support.distilling import in_child, needs_torch, trainers_logits

W = TINY.width
AS_DISTILLED = {
    "keys": {"norm_before_fc": True, "norm_before_residual": True, "rope.dimension_count": 4},
    "tensors": {"enc.output_norm.weight": heads.random_tensor("enc.output_norm.weight", (3 * W,))},
}
AS_LLAMA_3 = {
    "tensors": {
        "token_embd.weight": heads.random_tensor("own", (TINY.vocabulary, W)),
        "rope_freqs.weight": np.linspace(1, 8, TINY.head_dim // 2, dtype=np.float32),
    }
}


def llama_cpps_logits(model, tokens, states):
    """Those of each first guess, and of the second guess after the last of them."""
    context, count = engine_of(model).drafts[-1].context, len(tokens) - 2
    cache, encoded = context.head_states[0], context.inputs(list(states[:count]))
    logits, own = next(context.run([HeadBatch(cache, 0, tokens[1:-1], encoded, count)]))
    first = np.array(logits)
    second, _ = next(context.run([HeadBatch(cache, count, tokens[-1:], [own[-1]], 1)]))
    return first, np.array(second)[0]


@needs_torch
def test_the_same_weights_give_the_same_logits_also_once_written(load, tmp_path):
    target = heads.random_file(tmp_path / "target.gguf", "llama")
    kinds = [("eagle3", {}), ("eagle3-d2t", AS_DISTILLED), ("eagle3-d2t", AS_LLAMA_3)]
    files = [heads.random_file(tmp_path / f"{n}.gguf", k, **c) for n, (k, c) in enumerate(kinds)]
    copies = [file.with_suffix(".bare") for file in files]
    generator = np.random.default_rng(0)
    tokens = generator.integers(20, TINY.vocabulary, 9).tolist()
    states = np.float32(np.float16(generator.standard_normal((9, 3 * W))))
    results = in_child(trainers_logits, files, target, tokens, states, copies)
    for file, copy, (ids, (first, second)) in zip(files, copies, results, strict=True):
        conversion.finish(
            copy, written := copy.with_suffix(".2.gguf"), library.resolve(target), "", ignore
        )
        for path, tolerance in (file, 0.01), (written, 0.6):  # The copy is quantised.
            theirs = llama_cpps_logits(load(target, path, kernels="off"), tokens, states)
            assert first.std() > 2
            assert theirs[0][:, ids] == pytest.approx(first[:-1], abs=tolerance)
            assert theirs[1][ids] == pytest.approx(second[-1], abs=tolerance)
