"""The first weights of a new head.

Attention learns to copy from the context only after far more text than a laptop can write. So the
head starts out able to: half of its attention heads find an earlier place of the newest token, and
raise the logit of the token that followed there. The other half attend to the newest token itself,
since a token's embedding reaches the rest of the head only through attention.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from localspec.distillation.head_file import HeadConfig

# An earlier place of the same token gets about this score, and adds so much to a logit.
_MATCH_SCORE, _COPY_LOGIT = 12.0, 4.0
_STATE_GAIN, _SMALL = 0.5, 0.3
# The logits start with about this spread.
_LOGIT_SPREAD = 2.5


@dataclass(frozen=True)
class TargetSample:
    """What the first weights are fitted to, with a row for each of some tokens.

    `states` and `state_embeddings` are of tokens in the chats. `embeddings` and `output` are of
    the head's vocabulary, whose tokens have these `frequencies`.
    """

    states: Tensor
    state_embeddings: Tensor
    embeddings: Tensor
    output: Tensor
    frequencies: Tensor


def initial_weights(config: HeadConfig, sample: TargetSample) -> dict[str, Tensor]:
    width, inner = config.width, config.heads * config.head_size
    # A few numbers of a hidden state are a thousand times the rest.
    state_gain = (sample.states.square().mean(0) + 1e-12).rsqrt()
    spreads = sample.output.std(0)
    output_gain = _LOGIT_SPREAD / math.sqrt(width) / spreads.clamp_min(0.1 * spreads.mean().item())
    # Equal queries and keys make a cell attend to itself.
    queries = torch.cat([_random(inner, width), _SMALL * _random(inner, width)], 1)
    weights = {
        "enc.output_norm": state_gain,
        "fc": torch.cat([0.1 * _random(width, 2 * width), torch.eye(width)], 1),
        "blk.0.attn_norm": torch.ones(width),
        "blk.0.attn_norm_2": torch.full((width,), _STATE_GAIN),
        "blk.0.attn_q": queries,
        "blk.0.attn_k": queries.clone(),
        "blk.0.attn_v": torch.cat([_random(inner, width), _SMALL * _random(inner, width)], 1),
        "blk.0.attn_output": _SMALL * _random(width, inner),
        "blk.0.ffn_norm": torch.ones(width),
        "blk.0.ffn_gate": _random(config.ffn_width, width),
        "blk.0.ffn_up": _random(config.ffn_width, width),
        "blk.0.ffn_down": _SMALL * _random(width, config.ffn_width),
        "output_norm": output_gain,
    }
    _add_copying(weights, config, sample)
    return {f"{name}.weight": values.contiguous() for name, values in weights.items()}


def _add_copying(weights: dict[str, Tensor], config: HeadConfig, sample: TargetSample) -> None:
    """A cell has the state of one token and the embedding of the next, so one layer can copy.

    Its query is a short code of that embedding's token. Its key is the code of the state's token,
    which `fc` puts in the last numbers of the hidden state.
    """
    width, heads, size = config.width, config.heads // 2, config.head_size
    code_size, copied = min(size // 2, width // 8), min(heads * size, width)
    shares = (sample.frequencies.sqrt() / sample.frequencies.sqrt().sum())[:, None]
    embeddings = functional.rms_norm(sample.embeddings, (width,))
    whitened, _ = _whitened(embeddings, shares, width // 2)
    codes = whitened @ torch.linalg.qr(torch.randn(width // 2, code_size))[0]
    to_code = _regression(embeddings, codes, shares, 1e-3)
    early = (sample.states * weights["enc.output_norm"])[:, : config.target_width]
    own_codes = functional.rms_norm(sample.state_embeddings, (width,)) @ to_code.T
    to_own_code = _regression(early, own_codes, torch.tensor(1 / len(early)), 0.02)
    weights["fc"][-code_size:] = functional.pad(to_own_code, (0, 2 * config.target_width))

    gain = math.sqrt(_MATCH_SCORE * math.sqrt(size) / (_STATE_GAIN * code_size))
    queries, keys = (
        weights[f"blk.0.attn_{part}"].view(-1, size, 2 * width)[:heads] for part in "qk"
    )
    for matrix in queries, keys:
        matrix *= _SMALL
        matrix[:, -code_size:] = 0  # RoPE leaves these numbers alone.
    queries[:, -code_size:, :width] = gain * to_code
    keys[:, -code_size:, -code_size:] = gain * torch.eye(code_size)

    features, directions = _whitened(sample.output * weights["output_norm"], shares, copied)
    weights["blk.0.attn_v"][: heads * size] = 0
    weights["blk.0.attn_v"][:copied, :width] = _regression(embeddings, features, shares, 1e-3)
    weights["blk.0.attn_output"][:, :copied] = directions * _COPY_LOGIT / copied
    weights["output_norm"][-code_size:] = 0


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) / math.sqrt(columns)


def _whitened(rows: Tensor, shares: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows' first principal components at unit variance, and the matrix that gives them."""
    centred = rows - (shares * rows).sum(0)
    variances, axes = torch.linalg.eigh((centred.T @ (shares * centred)).double())
    floor = 0.05 * variances.mean().item()
    matrix = (axes[:, -count:] * variances[-count:].clamp_min(floor).rsqrt()).float()
    return centred @ matrix, matrix


def _regression(inputs: Tensor, outputs: Tensor, shares: Tensor, ridge: float) -> Tensor:
    """The matrix that best maps each input to its output."""
    gram = inputs.T @ (shares * inputs) + ridge * torch.eye(inputs.shape[1])
    solution: Tensor = torch.linalg.solve(gram, inputs.T @ (shares * outputs))
    return solution.T
