"""These generated models have real shapes, and drafts or heads that are right 75% of the time.

The vocabulary is put in one long cycle, so a reply repeats no token, and the prompt's last
character says where in the cycle the reply starts. A token's embedding is the output row of its
successor, scaled up so far that the random layers do all their work but change nothing.

The final norm of a draft or a head has random signs, which turn its logits into noise, and a small
mean, which raises the right token. Its softmax is therefore about as informative as a real one's,
and its second choice is sometimes right. Unlike a real one, it is no worse at later draft tokens.
"""

import string
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.bench.prompts import BenchPrompt
from localspec.generated import tokens, weights
from localspec.generated.file import Tensor
from localspec.generated.weights import ModelShape

_QWEN35 = ModelShape("mtp", 32, 4096, 12288, 16, 4, 256, vocabulary=248_320, context=262_144)
_SMALL = ModelShape("qwen3", 4, 1024, 256, 2, 1, vocabulary=16_384, ssm_heads=16)
# Each name has a target's shape and its draft's. A target without a draft has an MTP head.
PAIRS = {
    "generated:qwen3-8b": (
        ModelShape("qwen3", 36, 4096, 12288),
        ModelShape("qwen3", 28, 1024, 3072, heads=16, format="q4_0"),
    ),
    "generated:qwen3.5-2b": (
        replace(_QWEN35, layers=24, width=2048, ffn_width=6144, heads=8, kv_heads=2, ssm_heads=16),
        None,
    ),
    "generated:qwen3.5-9b": (_QWEN35, None),
    "generated:small-draft": (_SMALL, replace(_SMALL, layers=1, format="q4_0")),
    "generated:small-head": (replace(_SMALL, architecture="mtp"), None),
}
ACCEPT_RATE = 0.75
# This share of a reply lies outside the lowest quarter of the ids, where tokenizers put common
# tokens. At this share, pruning the draft's vocabulary neither raises nor lowers its acceptance.
_RARE_SHARE = 0.08
_EMBEDDING_SCALE = 1000.0
_STARTS = string.ascii_letters + string.digits
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def prompts(count: int, skip: int = 0) -> list[BenchPrompt]:
    """Returns prompts that share no prefix, and whose replies do not overlap."""
    starts = _STARTS[skip:][:count]
    return [BenchPrompt(c, "generated", f"{c}: go on from the place marked {c}") for c in starts]


def _successors(vocabulary: int) -> np.ndarray:
    """Returns the token that follows each token."""
    random, first = np.random.default_rng(0), len(tokens.vocabulary())
    common = random.permutation(np.arange(first, vocabulary // 4))
    rare = random.permutation(np.arange(vocabulary // 4, vocabulary))
    mixed = round(len(common) * _RARE_SHARE / (1 - _RARE_SHARE))
    cycle = np.concatenate([random.permutation([*common, *rare[:mixed]]), rare[mixed:]])
    successors = np.full(vocabulary, cycle[len(common) - 1])
    successors[cycle] = np.roll(cycle, -1)
    for number, character in enumerate(_STARTS):
        successors[tokens.byte_token(character)] = cycle[
            number * (len(common) // (len(_STARTS) + 1))
        ]
    return successors


def _noisy_norm(shape: ModelShape, accept_rate: float) -> np.ndarray:
    """Returns norm weights with which the right token has the best logit at the given rate.

    Wrong logits have a standard deviation of 1. The right one's lead over the best has about 1.5.
    """
    normal = NormalDist()
    best_wrong = normal.inv_cdf(1 - 0.4 / shape.vocabulary)
    lift = best_wrong + 1.5 * normal.inv_cdf(accept_rate) if accept_rate else 0.0
    signs = np.random.default_rng(1).permutation(np.resize([1.0, -1.0], shape.width))
    # The scale is the slope of the log-likelihood ratio where the choice is close.
    return np.asarray((best_wrong + lift) / 2 * (signs + lift * shape.width**-0.5), np.float32)


def _write(path: Path, shape: ModelShape, changed: Mapping[str, Tensor]) -> Path:
    table = shape.vocabulary, shape.width
    output, kind = weights.matrix(Type.Q6_K, *table)
    output[: len(tokens.vocabulary())] = 0
    scaled = weights.matrix(kind, *table, scale=_EMBEDDING_SCALE * shape.width**0.5)[0]
    tensors: dict[str, Tensor] = {
        "token_embd.weight": (scaled[_successors(shape.vocabulary)], kind),
        "output.weight": (output, kind),
    }
    tensors |= weights.layers(shape) | dict(changed)
    return weights.write_tensors(path, shape, tensors, _TEMPLATE)


def write_pair(
    folder: Path, name: str, accept_rate: float = ACCEPT_RATE
) -> tuple[Path, Path | None]:
    """Writes a target and its draft, if it has one. The target's replies depend on no rate."""
    target, draft = PAIRS[name]
    if draft:
        norm = {"output_norm.weight": _noisy_norm(draft, accept_rate)}
        draft_path = _write(folder / f"draft-{accept_rate}.gguf", draft, norm)
        return _write(folder / "target.gguf", target, {}), draft_path
    # The head reads only the token's embedding, and ignores the target's hidden state.
    projection = _EMBEDDING_SCALE * np.eye(target.width, 2 * target.width, dtype=np.float32)
    prefix = f"blk.{target.layers}.nextn"
    head: dict[str, Tensor] = {
        f"{prefix}.eh_proj.weight": (weights.quantised(projection, Type.Q8_0), Type.Q8_0),
        f"{prefix}.shared_head_norm.weight": _noisy_norm(target, accept_rate),
    }
    return _write(folder / f"target-{accept_rate}.gguf", target, head), None
