"""A head that is published as safetensors is converted for an installed model, and drafts."""

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.errors import ConversionError
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from tests.support import rules
from tests.support.head_checkpoints import checkpoint, contents
from tests.support.head_files import sized
from tests.support.heads import random_file, random_pair
from tests.support.marks import slow_except
from tests.support.processes import localspec_command

KINDS = ["mtp-file", "dflash", "dflash2", "dspark", "eagle3", "eagle3-d2t"]


def imported(path, quant="f16", target=None):
    [model] = import_path(path, quant, ignore, quantise, target)
    return model


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert np.allclose(ours[name].ravel(), values.ravel(), rtol=1e-3, atol=1e-6), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_gives_the_file_that_it_was_made_from(tmp_path, kind):
    target, head = random_pair(tmp_path, kind)
    imported(target)
    converted = imported(checkpoint(tmp_path / "head", head))
    assert pairing.choose(library.resolve(target), library.scan()) == [converted]
    (keys, tensors), (original_keys, original) = contents(converted.path), contents(head)
    assert_same_tensors(tensors, original)
    # Without that key, llama.cpp rotates all of a head.
    keys.setdefault("rope.dimension_count", keys["attention.key_length"])
    assert {key: keys[key] for key in original_keys if "GGUF" not in key}.items() <= (
        original_keys.items()
    )


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_mtp_layer_is_taken_from_a_whole_mixture(tmp_path, load, fused):
    whole = random_file(tmp_path / "whole.gguf", "mtp-moe")
    target = imported(random_file(tmp_path / "tuned.gguf", "qwen35moe"))
    converted = imported(checkpoint(tmp_path / "fox", whole, fused))
    trunk = tuple(f"blk.{layer}." for layer in range(4))
    wanted = {name: t for name, t in contents(whole)[1].items() if not name.startswith(trunk)}
    assert_same_tensors(contents(converted.path)[1], wanted)
    assert load(target.path, "auto").drafts == ["mtp-fox:f16"]


@pytest.mark.parametrize("kind", slow_except(KINDS, "dflash"))
def test_a_quantised_head_that_knows_the_rule_is_accepted(tmp_path, load, kind):
    target, head = rules.pair(tmp_path, kind)
    converted = imported(checkpoint(tmp_path / "head", head), "q8_0", str(target))
    options = {"max_tokens": 40, "temperature": 0, "speculation": 4}
    reply = load(target, converted.name).complete(rules.prompt(), **options)
    assert reply.text() == rules.text(rules.PROMPT_WORDS, 40)
    assert reply.stats.acceptance_rate > 0.9


@pytest.mark.parametrize(
    ("kind", "target", "changes", "expected"),
    [
        ("dflash", "qwen35", {}, {"rope.dimension_sections": [8, 0, 0, 0]}),
        ("dflash", "gemma4", {}, {"embedding_scale": 8.0}),
        ("dspark", "qwen3", {}, {"sample_from_anchor": True, "has_confidence_head": True}),
        ("dspark", "qwen3", {"transformer_layer_config": {}}, {"sample_from_anchor": False}),
        (
            "eagle3",
            "llama",
            {"eagle_aux_hidden_state_layer_ids": None},
            {"target_layers": [2, 2, 1]},
        ),
    ],
)
def test_keys_follow_from_the_target_and_the_layout(tmp_path, kind, target, changes, expected):
    model, head = random_pair(tmp_path, kind, target)
    converted = imported(checkpoint(tmp_path / "head", head, **changes), target=str(model))
    assert expected.items() <= contents(converted.path)[0].items()


@pytest.mark.parametrize(
    ("kind", "changes", "told"),
    [
        ("dflash", {"without": ["fc.weight"]}, "lacks the tensor fc"),
        ("dflash", {"dflash_config": {}}, "mask_token_id"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [9]}}, "layer 10"),
        ("dflash", {"block_size": -1}, "inconsistent"),
        ("dflash", {"num_target_layers": 5}, "there is none"),
        ("dspark", {"markov_head_type": "gated"}, "no gated Markov head"),
        ("eagle3", {"hidden_size": 96}, "there is none"),
        ("mtp-file", {"without": ["mtp.fc.weight"]}, "lacks the tensor blk.4.nextn.eh_proj"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_leaves_nothing(tmp_path, home, kind, changes, told):
    target, head = random_pair(tmp_path, kind)
    imported(target)
    with pytest.raises(ConversionError, match=told):
        imported(checkpoint(tmp_path / "head", head, **changes))
    assert not library.scan().heads
    assert not [*home.rglob("*.gguf"), *home.rglob("*.part")]


def test_the_target_must_be_named_if_several_may_be_meant(tmp_path):
    _, head = random_pair(tmp_path, "eagle3")
    for name, layers in (("short", 4), ("long", 8)):
        imported(random_file(tmp_path / f"{name}.gguf", "llama", **sized(layers=layers)))
    folder = checkpoint(tmp_path / "head", head, eagle_aux_hidden_state_layer_ids=None)
    with pytest.raises(ConversionError, match=r"long or short.*--target"):
        imported(folder)
    localspec_command("import", folder, "--quant", "f16", "--target", "long")
    assert contents(library.resolve("head:f16").path)[0]["target_layers"] == [2, 4, 5]


def test_a_head_is_pulled_from_its_safetensors_once_its_target_is_there(tmp_path, hub):
    target, head = random_pair(tmp_path, "dflash")
    for file in checkpoint(tmp_path / "head", head).iterdir():
        hub.put("some/fox-DFlash", file.name, file)
    with pytest.raises(ConversionError, match="there is none"):
        localspec.pull("some/fox-DFlash:f16")
    assert not hub.gets("model.safetensors")
    model = imported(target)
    pulled = localspec.pull("some/fox-DFlash:f16").target
    assert pairing.choose(model, library.scan()) == [pulled]


def test_a_head_with_a_part_in_a_pytorch_file_is_neither_imported_nor_pulled(tmp_path, hub):
    target, head = random_pair(tmp_path, "dflash")
    imported(target)
    folder = checkpoint(tmp_path / "head", head)
    (folder / "mask_embedding.pt").write_bytes(b"PK")
    for file in folder.iterdir():
        hub.put("some/head", file.name, file)
    with pytest.raises(ConversionError, match="PyTorch file"):
        imported(folder)
    with pytest.raises(ConversionError, match="PyTorch file"):
        localspec.pull("some/head:q8_0")
    assert not hub.gets("model.safetensors")


def test_a_target_is_refused_for_a_head_that_needs_no_converting(tmp_path):
    target, head = random_pair(tmp_path, "dflash")
    for path in (head, tmp_path):
        with pytest.raises(ConversionError, match="--target is only for"):
            imported(path, target=str(target))
