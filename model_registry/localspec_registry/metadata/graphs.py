"""The architectures whose graphs in the pinned llama.cpp can serve a draft head.

`python -m scripts.head_targets` writes this file from llama.cpp's source.
"""

PIN = "0.3.38"

# The graph gives the input of each layer.
LAYER_INPUTS = (
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss",
    "granite", "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense",
    "hunyuan_vl", "k2-horizon", "lfm2", "lfm2moe", "lfm3", "llama", "llama-embed", "maion-coder",
    "mimo2", "minicpm", "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4", "muse-glimmer",
    "muse-spark", "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe",
    "qwen3moe", "qwen3next", "qwen3tts", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1",
    "zaya1",
)  # fmt: skip

# It also gives the last layer's output, as the input of one more layer.
LAST_OUTPUT = (
    "deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe",
)  # fmt: skip

# The graph gives the final hidden state.
FINAL_STATE = (
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek2-ocr", "deepseek32", "deepseek4", "gemma4",
    "glm-dsa", "glm4moe", "glm5-next", "gpt-oss", "hy_v3", "mellum", "mimo2", "mistral4",
    "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35",
    "xing4_0",
)  # fmt: skip

# That state is `hyper_connection.count` residual streams side by side.
WIDE_STATE = (
    "deepseek4", "qwen4exp",
)  # fmt: skip

# There is a graph for an MTP layer.
MTP = (
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe",
    "glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next",
    "qwen4exp", "step35", "xing4_0",
)  # fmt: skip

# There may be several MTP layers, one for each draft token.
MTP_CHAINED = (
    "hy_v3", "mimo2", "step35",
)  # fmt: skip

# The MTP graph can leave out the states of tokens without logits, and some must.
MTP_MASKED = (
    "deepseek4", "glm5-next", "mimo2", "nemotron_h_moe", "qwen3next", "qwen4exp", "step35",
)  # fmt: skip

# The MTP context has a hybrid's memory, which splits a batch by sequences.
MTP_HYBRID = (
    "glm5-next", "qwen4exp",
)  # fmt: skip

# llama.cpp can undo a recurrent model's last tokens, from a state for each.
SNAPSHOTS = (
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "glm5-next", "inkling2",
    "inkling2_loop", "kimi-k3", "kimi-k31", "lfm2", "lfm2moe", "lfm3", "nemotron_h",
    "nemotron_h_moe", "qwen35", "qwen35moe", "qwen4exp",
)  # fmt: skip
