"""Writes quantised models of real shapes whose drafts and heads are right about 75% of the time.

All words stand in one long text, so a reply repeats nothing, and the prompt's last character says
where in it the reply starts. A token's embedding is the output row of the word after it, and is so
large that the random layers, though they do all their work, change nothing.

A draft's or a head's last norm has random signs, which turn its logits to noise, and a small mean,
which lifts the right word. So its softmax is about as good a guide as a real one's, and its second
choice is sometimes right. Unlike a real one, it is no worse at its later guesses.
"""

import string
from pathlib import Path
from statistics import NormalDist

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.bench.prompts import BenchPrompt
from localspec.generated import file, tokens, weights
from localspec.generated.weights import ModelShape

RIGHT = 0.75
# The share of the text outside the lowest quarter of the ids, where tokenizers put common words.
# A draft that computes only those logits loses as much by it as it gains from fewer wrong words.
RARE = 0.08
_LOUD = 1000.0
_STARTS = string.ascii_letters + string.digits
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def prompts(count: int, skip: int = 0) -> list[BenchPrompt]:
    """No two have the same beginning, or replies that overlap."""
    starts = _STARTS[skip:][:count]
    return [BenchPrompt(c, "generated", f"{c}: go on from the place marked {c}") for c in starts]


def _following(vocabulary: int) -> np.ndarray:
    """The word after each token."""
    random, first = np.random.default_rng(0), len(tokens.vocabulary())
    common = random.permutation(np.arange(first, vocabulary // 4))
    rare = random.permutation(np.arange(vocabulary // 4, vocabulary))
    mixed = round(len(common) * RARE / (1 - RARE))
    text = np.concatenate([random.permutation([*common, *rare[:mixed]]), rare[mixed:]])
    following = np.full(vocabulary, text[len(common) - 1])
    following[text] = np.roll(text, -1)
    for number, character in enumerate(_STARTS):
        following[tokens.byte_token(character)] = text[number * (len(common) // (len(_STARTS) + 1))]
    return following


def _blurring_norm(shape: ModelShape, right: float) -> np.ndarray:
    """In units of a wrong word's spread, the right word's is about 1.5 against the best of them."""
    normal = NormalDist()
    best_wrong = normal.inv_cdf(1 - 0.4 / shape.vocabulary)
    lift = best_wrong + 1.5 * normal.inv_cdf(right) if right else 0.0
    signs = np.random.default_rng(1).permutation(np.resize([1.0, -1.0], shape.width))
    # Scaled by the slope of the log-likelihood ratio where the choice is close.
    return np.float32((best_wrong + lift) / 2 * (signs + lift * shape.width**-0.5))


def _write(path: Path, shape: ModelShape, own: dict[str, object]) -> Path:
    table = shape.vocabulary, shape.width
    output, kind = weights.matrix(Type.Q6_K, *table)
    output[: len(tokens.vocabulary())] = 0
    loud = weights.matrix(kind, *table, scale=_LOUD * shape.width**0.5)[0]
    tensors = {
        "token_embd.weight": (loud[_following(shape.vocabulary)], kind),
        "output.weight": (output, kind),
    }
    tensors |= weights.layers(shape) | own
    plan, words = shape.layout(), tokens.large_vocabulary(shape.vocabulary)
    return file.write(path, plan.architecture, plan.keys, tensors, words, _TEMPLATE)


def target(path: Path, shape: ModelShape, right: float = RIGHT) -> Path:
    """With the architecture "mtp", it has a head that is right so often."""
    if shape.architecture != "mtp":
        return _write(path, shape, {})
    token_alone = _LOUD * np.eye(shape.width, 2 * shape.width, dtype=np.float32)
    head = {
        "eh_proj": (gguf.quantize(token_alone, Type.Q8_0), Type.Q8_0),
        "shared_head_norm": _blurring_norm(shape, right),
    }
    return _write(path, shape, {f"blk.{shape.layers}.nextn.{n}.weight": v for n, v in head.items()})


def draft(path: Path, shape: ModelShape, right: float = RIGHT) -> Path:
    """For any target with a vocabulary of its size."""
    return _write(path, shape, {"output_norm.weight": _blurring_norm(shape, right)})
