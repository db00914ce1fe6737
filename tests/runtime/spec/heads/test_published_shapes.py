"""Files with what llama.cpp's converters give to published heads and their targets."""

import dataclasses
from unittest import mock

import gguf
import pytest

from localspec.api.model import engine_of
from tests.support import rules
from tests.support.architectures import MASK, TINY
from tests.support.heads import random_file, random_tensor

pytestmark = pytest.mark.slow

W, WORDS, EXPERTS = TINY.width, TINY.vocabulary, 4
FEWER = WORDS * 7 // 8
M_ROPE = {"keys": {"rope.dimension_sections": [rules.W // 2, 0, 0, 0]}}
SLIDING = {"attention.sliding_window": 64, "attention.sliding_window_pattern": [True, False]}
UNRATED = {"tensors": {"conf_proj.weight": None, "conf_proj.bias": None}}


def acceptance(model, start, length, tokens=50):
    reply = model.complete(
        rules.text(start, length), max_tokens=tokens, temperature=0, speculation=12
    )
    assert reply.text() == rules.text(start + length, tokens)
    return reply.stats.acceptance_rate


@pytest.mark.parametrize(
    ("kind", "target", "changes"),
    [
        ("dflash", "qwen35", M_ROPE),
        ("dflash2", "qwen35", M_ROPE),
        ("dflash", "qwen3", {"keys": SLIDING}),
        ("dspark", "qwen3", UNRATED),
        ("dspark", "qwen3", {"keys": {"block_size": 16}}),
    ],
)
def test_a_head_is_rightly_driven(load, tmp_path, kind, target, changes):
    model = load(*rules.pair(tmp_path, kind, target, **changes))
    assert (acceptance(model, 0, 150), acceptance(model, 0, 200)) == (1, 1)


def test_a_head_without_a_tokenizer_has_its_mask(load, tmp_path):
    (folder := tmp_path / "bare").mkdir()
    with mock.patch.multiple(
        gguf.GGUFWriter,
        add_tokenizer_model=lambda writer, _: writer.add_string("tokenizer.ggml.model", "none"),
        **dict.fromkeys(("add_token_list", "add_token_types", "add_token_merges"), mock.Mock()),
    ):
        _, head = rules.pair(folder, "dflash", keys={"vocab_size": rules.SIZE.vocabulary})
    model = load(rules.pair(tmp_path, "dflash")[0], head)
    assert engine_of(model).drafts[-1].context.mask == MASK
    assert acceptance(model, 0, 60) == 1


def tensors(whole=(), in_blocks=(), blocks=TINY.layers):
    """Random tensors of these shapes. None removes one."""
    shapes = {f"blk.{n}.{name}": s for n in range(blocks) for name, s in dict(in_blocks).items()}
    return {name: s and random_tensor(name, s) for name, s in (shapes | dict(whole)).items()}


def mixture(**beside):
    """The keys and a block's shapes. `beside` gives each matrix's companions by their suffix."""
    shapes = {"ffn_gate_inp.weight": (EXPERTS, W)}
    wide = (TINY.ffn_width, W)
    for name, shape in {"ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}.items():
        shapes |= {f"{name}.weight": None, f"{name}_exps.weight": (EXPERTS, *shape)}
        shapes |= {f"{name}_{end.replace('_', '.')}": of(shape) for end, of in beside.items()}
    keys = {"expert_count": EXPERTS, "expert_used_count": 2}
    return keys | {"expert_feed_forward_length": TINY.ffn_width}, shapes


def gemma_with_shared_caches_and_embeddings_by_layer(target, head):
    size, each = dataclasses.replace(TINY, layers=6), 16
    keys = {"attention.shared_kv_layers": 4, "embedding_length_per_layer_input": each}
    keys["attention.head_count_kv"] = [size.kv_heads] * 6
    whole = {"per_layer_token_embd.weight": (WORDS, 6 * each), "output.weight": None}
    whole |= {"per_layer_model_proj.weight": (6 * each, W), "per_layer_proj_norm.weight": (each,)}
    block = {"inp_gate.weight": (each, W), "proj.weight": (W, each), "post_norm.weight": (W,)}
    random_file(target, "gemma4", size, keys=keys, tensors=tensors(whole, block, 6))
    return random_file(head, "assistant", size, keys={"attention.shared_kv_layers": 2})


def mtp_with_experts_and_tied_embeddings(target, head):
    keys, block = mixture(shexp_weight=lambda shape: shape)
    keys["expert_shared_feed_forward_length"] = TINY.ffn_width
    block["ffn_gate_inp_shexp.weight"] = (W,)
    more = tensors({"output.weight": None}, block, TINY.layers + 1)
    random_file(target, "mtp", architecture="qwen35moe", keys=keys, tensors=more)


def eagle_on_the_final_state_of_gpt_oss(target, head):
    keys, block = mixture(exps_bias=lambda shape: (EXPERTS, shape[0]))
    block |= {"ffn_norm.weight": None, "post_attention_norm.weight": (W,)}
    block |= {"attn_sinks.weight": (TINY.heads,), "attn_output.bias": (W,)}
    block["ffn_gate_inp.bias"] = (EXPERTS,)
    keys["attention.sliding_window"] = TINY.window
    random_file(target, "llama", architecture="gpt-oss", keys=keys, tensors=tensors((), block))
    return random_file(head, "eagle3", keys={"target_layers": [1, 2, TINY.layers]})


def eagle_of_another_width_with_its_own_embeddings(target, head):
    random_file(target, "llama")
    size = dataclasses.replace(TINY, width=96)
    keys = {"target_hidden_size": W, "norm_before_fc": True, "norm_before_residual": True}
    own = {"fc.weight": (96, 3 * W), "enc.output_norm.weight": (3 * W,)}
    own["token_embd.weight"] = (WORDS, 96)
    return random_file(head, "eagle3-d2t", size, keys=keys, tensors=tensors(own))


def dspark_with_five_of_36_layers_and_fewer_words(target, head):
    random_file(target, "qwen3", dataclasses.replace(TINY, layers=36))
    keys = {"target_layers": [2, 10, 18, 26, 34], "block_size": 7}
    own = {"fc.weight": (W, 5 * W), "d2t": (FEWER,), "output.weight": (FEWER, W)}
    own["markov_w2.weight"] = (FEWER, 32)
    return random_file(head, "dspark", keys=keys, tensors=tensors(own))


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("assistant", gemma_with_shared_caches_and_embeddings_by_layer),
        ("mtp", mtp_with_experts_and_tied_embeddings),
        ("eagle3", eagle_on_the_final_state_of_gpt_oss),
        ("eagle3", eagle_of_another_width_with_its_own_embeddings),
        ("dspark", dspark_with_five_of_36_layers_and_fewer_words),
    ],
)
def test_draft_tokens_are_those_of_llama_cpp(compare, tmp_path, kind, write):
    head = write(target := tmp_path / "t.gguf", tmp_path / "h.gguf")
    # Without the penalty, these targets soon repeat one token.
    prompt = "Sphinx of black quartz, judge my vow. " * 4
    assert compare(kind, target, head, prompt, repeat_penalty=10).drafted
