"""Writes a generated head as the safetensors checkpoint that its publisher would have."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import save_file

_NAMES = {
    r"^token_embd": "embed_tokens",
    r"^output_norm": "norm",
    r"^output\.": "lm_head.",
    r"^enc\.output_norm": "hidden_norm",
    r"^markov_": "markov_head.markov_",
    r"^conf_proj": "confidence_head.proj",
    r"^selector_hidden": "candidate_selector.hidden_projection",
    r"^selector_(\w+)\.weight": r"candidate_selector.\1_codebook",
    r"^blk\.": "layers.",
    r"attn_conv_": "attention_conv.",
    r"ffn_conv_": "mlp_conv.",
    r"conv\.base": "conv.base_kernel",
    r"conv\.proj": "conv.kernel_projection",
    r"attn_norm_2": "hidden_norm",
    r"attn_norm": "input_layernorm",
    r"ffn_norm|post_attention_norm": "post_attention_layernorm",
    r"attn_([qk])_norm": r"self_attn.\1_norm",
    r"attn_([qkvo])(utput)?\.": r"self_attn.\1_proj.",
    r"ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    r"ffn_gate_inp": "mlp.gate",
    r"ffn_(\w+)_shexp": r"mlp.shared_expert.\1_proj",
    r"ffn_(\w+)_exps": r"mlp.experts.\1_proj",
    r"ffn_(\w+)\.": r"mlp.\1_proj.",
    r"layers.\d+.nextn.eh_proj": "mtp.fc",
    r"layers.\d+.nextn.enorm": "mtp.pre_fc_norm_embedding",
    r"layers.\d+.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    r"layers.\d+.nextn.shared_head_norm": "mtp.norm",
}


def contents(path):
    """A GGUF file's keys without the architecture's name, and its tensors."""
    reader = gguf.GGUFReader(path)
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {name.removeprefix(prefix): field.contents() for name, field in reader.fields.items()}
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def _renamed(name):
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _halves(rows, size):
    """From rows that are rotated with their neighbours to rows that are in two halves."""
    return rows.reshape(-1, size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _eagle3(keys, tensors, config):
    for name in ("layers.0.self_attn.q_proj.weight", "layers.0.self_attn.k_proj.weight"):
        tensors[name] = _halves(tensors[name], config["head_dim"])
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    config["draft_vocab_size"] = len(tensors.get("d2t", range(config["vocab_size"])))
    config["eagle_aux_hidden_state_layer_ids"] = keys["target_layers"]
    return {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}


def _dflash(keys, tensors, config):
    own = {key: value for key, value in keys.items() if key.startswith(("conv_", "selector_"))}
    own["mask_token_id"] = keys["tokenizer.ggml.mask_token_id"]
    own["target_layer_ids"] = [layer - 1 for layer in keys["target_layers"]]
    kind = "DSpark" if "markov_head.markov_w1.weight" in tensors else "DFlash"
    config |= {"architectures": [f"{kind}DraftModel"], "model_type": "qwen3"}
    config |= {"dflash_config": own, "block_size": keys["block_size"]}
    return tensors


def _mtp(keys, tensors, config):
    """The model's own layers are kept, in any layout, as the converter must pass them over."""
    layers, moe = keys["block_count"] - 1, "expert_count" in keys
    config |= {
        "architectures": [f"Qwen3_5{'Moe' * moe}ForCausalLM"],
        "model_type": f"qwen3_5{'_moe' * moe}_text",
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": 1,
        "full_attention_interval": keys["full_attention_interval"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.state_size"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
    }
    sections = keys["rope.dimension_sections"][:3]
    config["rope_parameters"] |= {"mrope_section": sections, "partial_rotary_factor": 1.0}
    stored = {}
    for name, values in tensors.items():
        name = name.replace(f"layers.{layers}.", "mtp.layers.0.")
        name = name if name.startswith(("mtp.", "lm_head")) else f"model.language_model.{name}"
        stored[name] = values - ("norm" in name)
    if moe:
        config |= {
            "num_experts": keys["expert_count"],
            "num_experts_per_tok": keys["expert_used_count"],
            "moe_intermediate_size": keys["expert_feed_forward_length"],
            "shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"],
        }
        gate = "mtp.layers.0.mlp.shared_expert_gate.weight"
        stored[gate] = stored[gate][None]
    return stored


def _split_experts(stored, fused):
    prefix = "mtp.layers.0.mlp.experts."
    if f"{prefix}up_proj.weight" not in stored:
        return
    parts = {part: stored.pop(f"{prefix}{part}_proj.weight") for part in ("gate", "up", "down")}
    if fused:
        stored[f"{prefix}gate_up_proj"] = np.concatenate([parts["gate"], parts["up"]], axis=1)
        stored[f"{prefix}down_proj"] = parts["down"]
        return
    for part, experts in parts.items():
        stored |= {f"{prefix}{n}.{part}_proj.weight": each for n, each in enumerate(experts)}


def checkpoint(folder, head, fused=False, without=(), **changes):
    """Writes the GGUF file `head` into a new folder. `changes` go into its `config.json`."""
    keys, tensors = contents(head)
    config = {
        "vocab_size": len(keys["tokenizer.ggml.tokens"]),
        "num_hidden_layers": keys["block_count"],
        "max_position_embeddings": keys["context_length"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": keys["attention.head_count_kv"],
        "head_dim": keys["attention.key_length"],
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    }
    stored = {_renamed(name): values for name, values in tensors.items()}
    if "d2t" in stored:
        config["draft_vocab_size"] = len(stored["d2t"])
        stored["t2d"] = np.isin(np.arange(config["vocab_size"]), stored["d2t"])
        stored["d2t"] = stored["d2t"] - np.arange(len(stored["d2t"]))
    arrange = {"eagle3": _eagle3, "dflash": _dflash}.get(keys["general.architecture"], _mtp)
    _split_experts(stored := arrange(keys, stored, config), fused)
    folder.mkdir()
    kept = {n: np.ascontiguousarray(values) for n, values in stored.items() if n not in without}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes), "utf-8")
    return folder
