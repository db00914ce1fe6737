"""Drafts and heads for the generated models, which are right as often as asked.

A guess is the right token's code plus noise, and the noise is the code after it with other signs.
The logits are the guess's products with all codes, scaled so that their softmax is the true
probability of each token. So a sure guess is mostly right, and a second choice is sometimes right.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.common import generated_text as text
from benchmarks.common.generated_text import CODE, Floats
from localspec.generated import file, tokens, weights
from localspec.generated.file import Quantised, Tensor
from localspec.generated.weights import ModelShape

BLOCK_SIZE = 16


class AcceptRates(NamedTuple):
    """How often a head's first guess is right, and each later one if those before it were."""

    first: float
    later: float


class _Guess(NamedTuple):
    """The weights of the right code and of the noise in a guess, and the scale of its logits."""

    signal: float
    noise: float
    logit_scale: float


def _signs(depth: int) -> Floats:
    return np.random.default_rng([3, depth]).choice(np.array([-1, 1], np.float32), CODE)


@functools.cache
def _tolerated_noise() -> Floats:
    """Returns, for some of the text's tokens, the noise at which another token first wins."""
    codes, tolerated = text.codes(), []
    for start in range(0, text.LENGTH // 2, 256):
        places = np.arange(start, start + 256)
        lead, noise = CODE - codes[places] @ codes.T, (_signs(0) * codes[places + 1]) @ codes.T
        noise -= noise[np.arange(256), places, None]
        tolerated.append(1 / (noise / np.maximum(lead, 1)).max(axis=1).clip(1e-6))
    return np.concatenate(tolerated)


def _guess(rate: float) -> _Guess:
    """A guess that is never right is as sure of itself as a usual one."""
    noise = float(np.quantile(_tolerated_noise(), 1 - (rate or 0.75)))
    length = (1 + noise**2) ** 0.5
    return _Guess(bool(rate) / length, noise / length, length / noise**2)


def _guessing(guess: _Guess, depth: int, width: int) -> Floats:
    """Returns the matrix that turns an embedding into the guess at a depth."""
    signal, noise = (np.eye(CODE, width, CODE * (depth + n), np.float32) for n in (0, 1))
    matrix: Floats = guess.signal * signal + guess.noise * _signs(depth)[:, None] * noise
    return matrix


def _exact(matrix: Floats) -> Quantised:
    """Q8_0 keeps a matrix as it is if no block has two different magnitudes."""
    return weights.quantised(matrix, Type.Q8_0), Type.Q8_0


def draft_model(shape: ModelShape, rate: float) -> dict[str, Tensor]:
    """Returns the tensors that make a model a draft. Its embeddings start with its guesses."""
    guess, width, rows = _guess(rate), shape.width, text.embeddings(shape.width)
    rows[:, :CODE] = rows @ _guessing(guess, 0, width).T
    return {
        "token_embd.weight": text.embedding_table(shape.vocabulary, rows),
        "output_norm.weight": text.final_norm(width, guess.logit_scale / text.code_scale(width)),
    }


def mtp_head(shape: ModelShape, rates: AcceptRates) -> dict[str, Tensor]:
    """Returns the tensors that make a built-in MTP head guess from its token's embedding.

    Its own hidden state also has the next right code, and the target's does not. It subtracts some
    of that code, and so its later guesses are worse.
    """
    first, later, width = _guess(rates.first), _guess(rates.later), shape.width
    projection = np.eye(width, 2 * width, dtype=np.float32)
    projection[:CODE] = _guessing(first, 0, 2 * width)
    loss = first.signal - later.signal * first.noise / later.noise
    # All of that state's energy is in two codes.
    loss *= text.code_scale(width) / (width / (2 * CODE)) ** 0.5
    projection[:CODE] -= loss * np.eye(CODE, 2 * width, width + CODE, np.float32)
    norm = text.final_norm(width, first.logit_scale / text.code_scale(width), n_codes=2)
    return {
        f"blk.{shape.layers}.nextn.eh_proj.weight": _exact(text.SCALE * projection),
        f"blk.{shape.layers}.nextn.shared_head_norm.weight": norm,
    }


def _looking_back(distance: int, head_dim: int) -> Floats:
    """Returns a query. After RoPE it scores 1 with the key `_looking_back(0)` that lies so far
    back, and about -1 or less with any other in the block.
    """
    pairs = head_dim // 2
    vector = np.zeros(pairs, np.complex64)
    vector[:16] = np.exp(-1j * distance * 10_000.0 ** (-np.arange(16) / pairs))
    # The last pair hardly turns, so it lowers every score alike.
    vector[-1] = (-1 if distance else 1) * 15**0.5
    return np.concatenate([vector.real, vector.imag])


def _dflash_attention(shape: ModelShape, rates: AcceptRates) -> dict[str, Tensor]:
    """Returns the first layer's attention, with one head for the guess at each depth.

    That head finds the block's first token only from the right row. Elsewhere it finds a mask or
    the context, whose values are zero.
    """
    width, size, group = shape.width, shape.head_dim, shape.heads // shape.kv_heads
    queries = np.zeros((shape.heads, size, width), np.float32)
    keys, values = np.zeros((2, shape.kv_heads, size, width), np.float32)
    output = np.zeros((width, shape.heads, size), np.float32)
    keys[..., text.codes_width(width)] = _looking_back(0, size)
    for depth in range(BLOCK_SIZE - 1):
        kv_head, half = divmod(depth, size // CODE)
        head, part = kv_head * group + half, slice(half * CODE, (half + 1) * CODE)
        guess = _guess(rates.later if depth else rates.first)
        queries[head, :, text.codes_width(width)] = _looking_back(depth + 1, size)
        values[kv_head, part] = _guessing(guess, depth, width)
        # A tenth of the guess hardly changes the norm of a mask. The final norm restores it.
        output[:CODE, head, part] = np.eye(CODE) * guess.logit_scale * text.SCALE / 10
    matrices = {
        "attn_q": queries.reshape(-1, width),
        "attn_k": keys.reshape(-1, width),
        "attn_v": values.reshape(-1, width) / text.code_scale(width),
        "attn_output": output.reshape(width, -1),
    }
    tensors: dict[str, Tensor] = {name: _exact(matrix) for name, matrix in matrices.items()}
    tensors |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), np.full(size, 8, np.float32))
    return {f"blk.0.{name}.weight": tensor for name, tensor in tensors.items()}


def write_dflash(path: Path, shape: ModelShape, target: ModelShape, rates: AcceptRates) -> Path:
    """Writes a DFlash head, which borrows its target's tables as published ones do."""
    width = shape.width
    tapped = np.linspace(1, target.layers - 2, shape.layers).round().astype(int).tolist()
    keys = shape.layout().keys | {
        "target_layers": tapped,
        "block_size": BLOCK_SIZE,
        "rope.dimension_sections": [shape.head_dim // 2, 0, 0, 0],
    }
    tensors = weights.layers(shape) | _dflash_attention(shape, rates)
    tensors["fc.weight"] = weights.matrix(Type.Q4_K, width, len(tapped) * width)
    tensors["enc.output_norm.weight"] = np.zeros(width, np.float32)
    tensors["output_norm.weight"] = text.final_norm(width, 10)
    vocabulary = tokens.large_vocabulary(shape.vocabulary)
    mask = {"tokenizer.ggml.mask_token_id": text.MASK}
    return file.write(path, "dflash", keys, tensors, vocabulary, text.TEMPLATE, metadata=mask)
