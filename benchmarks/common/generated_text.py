"""The one text that the generated models write, and the two tables that make them write it.

The text is a cycle of different tokens, and a prompt's last character says where a reply starts.
Each of its tokens has a code of random signs, which is that token's row of the output matrix. An
embedding starts with the codes of the tokens that follow. It is scaled up so far that the random
layers do all their work but change nothing.

The rest of an embedding serves the routers of a mixture of experts. One part is the same for all
tokens, which makes some experts popular, and another drifts along the text. Of 8 experts in 256,
neighbouring tokens then share 35%. Real models share 26% (GLM-4.7-Flash, ml-explore/mlx-lm#1485) to
45% (Qwen3-30B-A3B, kekzl/imp#1359).
"""

import functools
import string

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.bench.prompts import BenchPrompt
from localspec.generated import tokens, weights
from localspec.generated.file import Quantised
from localspec.generated.weights import ModelShape

Floats = NDArray[np.float32]

LENGTH, CODE = 8192, 64
# The root mean square of an embedding.
SCALE = 1000.0
MASK = tokens.CONTROLS.index("<pad>")
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_STARTS = string.ascii_letters[:15]
# This share of the text lies outside the pruned vocabulary of a draft. Pruning then costs a little
# more than the half point of acceptance that it costs SmolLM2.
_RARE_SHARE = 0.01
# The shares of an embedding's energy, and the correlation of the drifting part between neighbours.
_CODES_SHARE, _CONSTANT_SHARE, _DRIFT_SHARE, _DRIFT = 0.24, 0.25, 0.51, 0.9


def prompts(count: int, skip: int = 0) -> list[BenchPrompt]:
    """Returns prompts that share no prefix, and whose first 500 tokens of reply do not overlap."""
    starts = _STARTS[skip:][:count]
    return [BenchPrompt(c, "generated", f"{c}: from {c}") for c in starts]


@functools.cache
def codes() -> Floats:
    """Returns the code of each token of the text, in order."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (LENGTH, CODE))


def token_ids(vocabulary: int) -> NDArray[np.intp]:
    random, bands = np.random.default_rng(0), DraftVocab(vocabulary).bands
    common, rare = vocabulary * bands.sum() // len(bands), round(_RARE_SHARE * LENGTH)
    ids = [
        random.choice(np.arange(len(tokens.vocabulary()), common), LENGTH - rare, replace=False),
        random.choice(np.arange(common, vocabulary), rare, replace=False),
    ]
    return random.permutation(np.concatenate(ids))


def codes_width(width: int) -> int:
    """Returns how many numbers of an embedding are codes. The constant part follows them."""
    return min(16 * CODE, width - 512)


def code_scale(width: int) -> float:
    """Returns the size of a code's numbers in an embedding that has been normalised."""
    return float(np.sqrt(_CODES_SHARE * width / codes_width(width)))


def embeddings(width: int) -> Floats:
    """Returns the normalised embedding of each token of the text, in order."""
    ahead = [np.roll(codes(), -1 - n, axis=0) for n in range(codes_width(width) // CODE)]
    constant = np.full((LENGTH, CODE), np.sqrt(_CONSTANT_SHARE * width / CODE), np.float32)
    shape = LENGTH, width - codes_width(width) - CODE
    drift = np.random.default_rng(1).standard_normal(shape, np.float32)
    for place in range(1, LENGTH):
        drift[place] += _DRIFT * drift[place - 1]
    drift *= (_DRIFT_SHARE * width) ** 0.5 / np.linalg.norm(drift, axis=1, keepdims=True)
    return np.hstack([code_scale(width) * np.hstack(ahead), constant, drift])


def embedding_table(vocabulary: int, rows: Floats) -> Quantised:
    """Returns the table in which the text has the `rows`. A mask has only the constant part."""
    width = rows.shape[1]
    mask = np.zeros(width, np.float32)
    mask[codes_width(width) :][:CODE] = np.sqrt(width / CODE)
    # A token outside the text stands for any in it. The last start is for a warm-up.
    places = np.random.default_rng(2).integers(LENGTH, size=vocabulary)
    places[token_ids(vocabulary)] = np.arange(LENGTH)
    spacing = LENGTH // (len(_STARTS) + 1)
    for number, character in enumerate(f"{_STARTS}."):
        places[tokens.byte_token(character)] = number * spacing
    places[MASK] = LENGTH
    return weights.quantised(SCALE * np.vstack([rows, mask]), Type.Q6_K)[places], Type.Q6_K


def output_matrix(shape: ModelShape) -> Quantised:
    """Returns a matrix whose first block has only the codes. No final norm passes the others."""
    matrix, kind = weights.matrix(Type.Q6_K, shape.vocabulary, shape.width)
    span, size = GGML_QUANT_SIZES[kind]
    matrix[:, :size] = 0
    blocks = np.pad(codes(), ((0, 0), (0, span - CODE)))
    matrix[token_ids(shape.vocabulary), :size] = weights.quantised(blocks, kind)
    return matrix, kind


def final_norm(width: int, weight: float, n_codes: int = 1) -> Floats:
    """Returns the weights of a norm that passes only the first codes."""
    norm = np.zeros(width, np.float32)
    norm[: n_codes * CODE] = weight
    return norm
