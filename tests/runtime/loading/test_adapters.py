import gguf
import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.model import preflight
from localspec.backend.model.quantise import quantise
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.growing import planned
from tests.support.sequences import target_sequence
from tests.support.texts import finished, noise

GREEDY = {"temperature": 0, "max_tokens": 30}
RANK, ALPHA = 32, 16.0
SHAPES = {"blk.0.attn_v.weight": (64, 64), "blk.1.ffn_down.weight": (64, 128)}
SHAPES["output.weight"] = (len(tiny.vocabulary()), 64)
check_loadable = preflight.check_loadable


def write_adapter(path, seed=0, kind="F32", shapes=SHAPES, architecture="llama", alpha=ALPHA):
    """Gives what it adds to each matrix."""
    random, tensors, added = np.random.default_rng(seed), {}, {}
    kind = gguf.GGMLQuantizationType[kind]
    for name, (rows, columns) in shapes.items():
        a, b = (random.normal(0, 0.15, s).astype("f4") for s in ((RANK, columns), (rows, RANK)))
        b[: len(tiny.CONTROLS)] = 0
        added[name] = ALPHA / RANK * b @ a
        tensors[f"{name}.lora_a"] = gguf.quantize(a, kind), kind
        tensors[f"{name}.lora_b"] = gguf.quantize(b, kind), kind
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    tiny.write(path, architecture, {}, tensors, tiny.vocabulary(), metadata=metadata)
    return added


def write_merged(path, *additions):
    reader = gguf.GGUFReader(tiny.random_model(path), "r+")
    for tensor in reader.tensors:
        tensor.data[...] += sum(added.get(tensor.name, 0) for added in additions)
    reader.data.flush()
    return path


def test_adapters_give_the_model_that_has_them_merged_in(files, tmp_path, load):
    paths = [tmp_path / "one.gguf", tmp_path / "two.gguf"]
    added = [write_adapter(path, seed) for seed, path in enumerate(paths)]
    merged = load(write_merged(tmp_path / "merged.gguf", *added))
    bare, adapted = load(files["target"]), load(files["target"], files["good"], lora=paths)
    replies = [finished(model.chat("Hi", **GREEDY)) for model in (merged, adapted, bare)]
    assert replies[0].tokens == replies[1].tokens != replies[2].tokens
    assert np.abs(np.subtract(adapted.embed("Hi"), merged.embed("Hi"))).max() < 0.002


@pytest.fixture(scope="module")
def quantised(files, tmp_path_factory):
    quantise(files["target"], path := tmp_path_factory.mktemp("q") / "q.gguf", "q8_0", "", ignore)
    return path


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0"])
def test_an_adapter_is_right_on_packed_weights(quantised, tmp_path, load, kernels, kind):
    added = write_adapter(adapter := tmp_path / "adapter.gguf", kind=kind)
    adapted = load(quantised, lora=str(adapter), kernels=kernels)
    models = load(write_merged(tmp_path / "merged.gguf", added)), adapted, load(quantised)
    wanted, ours, bare = (np.array(target_sequence(m).feed(range(10, 30), 20)) for m in models)
    # What is left is the rounding of Q8_0.
    assert np.abs(ours - wanted).mean() < 0.1 * np.abs(bare - wanted).mean()
    assert bool(engine_of(adapted).kernel_share) == bool(engine_of(adapted).target.weights.kernels)


def test_cached_prompts_on_disk_belong_to_one_adapter(files, tmp_path, load):
    def cached(lora):
        with load(files["target"], lora=lora, disk_cache=99) as model:
            return finished(model.complete(noise(300), max_tokens=1)).stats.cached_tokens

    write_adapter(path := tmp_path / "adapter.gguf")
    assert [cached(None), cached(path), cached(path), cached(None)] == [0, 0, 299, 299]
    write_adapter(path, seed=1)
    assert cached(path) == 0


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"shapes": {"blk.0.attn_v.weight": (64, 96)}}, "does not fit target.*incorrect shape"),
        ({"shapes": {"blk.7.attn_v.weight": (64, 64)}}, "does not fit target.*does not exist"),
        ({"architecture": "gemma3"}, "does not fit target.*mismatch"),
        ({"alpha": "much"}, "crashes on .*adapter.gguf"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(files, tmp_path, load, monkeypatch, changes, told):
    if "crashes" in told:
        monkeypatch.setattr(preflight, "check_loadable", check_loadable)
    write_adapter(path := tmp_path / "adapter.gguf", **changes)
    with pytest.raises(localspec.LoadError, match=told):
        load(files["target"], lora=path)


def test_what_is_no_adapter_is_refused(files, tmp_path, load):
    for path, told in [
        (files["good"], "a whole model, not an adapter"),
        (tmp_path, "convert_lora_to_gguf"),
        (tmp_path / "none.gguf", "There is no file"),
    ]:
        with pytest.raises(localspec.LoadError, match=told):
            load(files["target"], lora=path)


def test_the_plan_counts_each_tensor_with_its_layer(files, tmp_path):
    write_adapter(adapter := tmp_path / "adapter.gguf")
    bare, adapted = (planned(files["target"], lora=n * [adapter]).target.estimate for n in (0, 2))
    tensors = gguf.GGUFReader(adapter).tensors
    assert adapted.total - bare.total == 2 * sum(tensor.n_bytes for tensor in tensors)
    first = sum(tensor.n_bytes for tensor in tensors if tensor.name.startswith("blk.0."))
    assert adapted.blocks[0] - bare.blocks[0] == 2 * first > 0
