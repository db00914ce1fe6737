"""Top-k on a GPU gives the best logits, and lets llama.cpp reuse its graphs."""

import numpy as np
import pytest

from localspec.api.model import engine_of
from localspec.backend.ffi import devices
from localspec.backend.interface import SeqBatch, TopKLogits
from localspec.backend.step.logits import top
from tests.support import gpu, tiny
from tests.support.sequences import target_sequence

pytestmark = pytest.mark.gpu
TEXT = list(range(40, 60))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    if any(device.unified for device in devices.gpus()):
        pytest.skip("Whole rows are read where the GPU shares main memory.")
    path = tmp_path_factory.mktemp("top") / "target.gguf"
    return gpu.model_file(path, tokens=tiny.large_vocabulary(20_000), layers=2)


@pytest.mark.parametrize("rows", [1, 3, 8, 20])
def test_backend_top_k_gives_the_best_logits_of_each_token(target, rows):
    with gpu.on_cpu(target) as model:
        expected = target_sequence(model).feed(TEXT, rows).copy()
    with gpu.on_gpu(target) as model:
        outputs = target_sequence(model).feed(TEXT, rows)
        assert [type(row) for row in outputs] == [TopKLogits] * rows
        for row, on_cpu in zip(outputs, expected, strict=True):
            whole = row.whole()
            assert whole == pytest.approx(on_cpu, abs=gpu.ROUNDING)
            assert whole[row.best[1].astype(int)].tolist() == row.best[0].tolist()
            assert top(row, 64)[1].tolist() == np.sort(whole)[:-65:-1].tolist()


def test_trees_of_any_form_share_one_graph(target):
    random = np.random.default_rng(0)
    with gpu.on_gpu(target) as model:
        context, sequence = engine_of(model).target, target_sequence(model)
        sequence.feed(TEXT)
        before = context.passes()[1]
        for _ in range(12):
            parents = [-1, 0, 1, *(int(random.integers(row)) for row in range(3, 14))]
            context.run(
                [
                    SeqBatch(
                        sequence,
                        random.integers(6, 260, 14).tolist(),
                        14,
                        parents,
                        main_chain_len=3,
                    )
                ]
            )
            sequence.keep([0, 1])
        assert context.passes()[1] - before == 11
