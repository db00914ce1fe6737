"""Generated models in the shapes and formats of real ones, each with a draft or a head.

`generated_text` explains their replies, and `generated_drafts` their guesses.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.common import generated_drafts as drafts
from benchmarks.common import generated_text as text
from benchmarks.common.generated_drafts import AcceptRates
from benchmarks.common.generated_text import prompts
from localspec.generated import weights
from localspec.generated.file import Tensor
from localspec.generated.weights import ModelShape

__all__ = ["PAIRS", "USELESS", "add_arguments", "pair_of", "prompts", "write_pair"]


@dataclass(frozen=True)
class GeneratedPair:
    """A target with a `draft` model, a `dflash` head, or else a built-in MTP head."""

    target: ModelShape
    rates: AcceptRates
    draft: ModelShape | None = None
    dflash: ModelShape | None = None


# The later rates are assumed. With them a chain gives 3.3 tokens a step from 5 of MTP's guesses,
# and 6.8 from 15 of DFlash's, for which 5 to 8 are reported.
_DRAFT, _MTP, _DFLASH = AcceptRates(0.75, 0.75), AcceptRates(0.8, 0.72), AcceptRates(0.9, 0.86)
USELESS = AcceptRates(0, 0)

_9B = ModelShape("mtp", 32, 4096, 12288, 16, 4, 256, vocabulary=248_320, context=262_144)
_4B = replace(_9B, width=2560, ffn_width=9216, format="ud-q4_k_xl")
_2B = replace(_9B, layers=24, width=2048, ffn_width=6144, heads=8, kv_heads=2, ssm_heads=16)
# This has 12 of Qwen3.6-35B-A3B's 40 layers. It also has only that share of the vocabulary, so that
# the output matrix takes as much of a pass as in the whole model.
_MIXTURE = replace(_9B, layers=12, width=2048, ffn_width=512, kv_heads=2, vocabulary=74_496)
_SMALL = ModelShape("qwen3", 4, 1536, 256, 2, 1, vocabulary=16_384, ssm_heads=4, ssm_groups=2)
PAIRS = {
    "generated:qwen3-8b": GeneratedPair(
        ModelShape("qwen3", 36, 4096, 12288),
        _DRAFT,
        draft=ModelShape("qwen3", 28, 1024, 3072, heads=16, format="q4_0"),
    ),
    "generated:qwen3.5-2b": GeneratedPair(_2B, _MTP),
    "generated:qwen3.5-4b": GeneratedPair(_4B, _MTP),
    "generated:qwen3.5-4b-dflash": GeneratedPair(
        replace(_4B, architecture="qwen35"),
        _DFLASH,
        dflash=ModelShape("qwen3", 5, 2560, 9728, vocabulary=_4B.vocabulary, context=_4B.context),
    ),
    "generated:qwen3.5-9b": GeneratedPair(_9B, _MTP),
    "generated:experts": GeneratedPair(replace(_MIXTURE, experts=256, format="ud-q4_k_m"), _MTP),
    "generated:small-draft": GeneratedPair(
        _SMALL, _DRAFT, draft=replace(_SMALL, layers=1, format="q4_0")
    ),
    "generated:small-head": GeneratedPair(replace(_SMALL, architecture="mtp"), _MTP),
    "generated:small-dflash": GeneratedPair(
        replace(_SMALL, architecture="qwen35"),
        _DFLASH,
        dflash=replace(_SMALL, layers=1, heads=16, kv_heads=8),
    ),
    "generated:small-experts": GeneratedPair(replace(_SMALL, architecture="mtp", experts=32), _MTP),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generated models").add_argument
    add("--keep", type=Path, metavar="FOLDER", help="keep them here, and use those already here")
    add(
        "--accept-rates",
        type=_rate,
        nargs=2,
        metavar=("FIRST", "LATER"),
        help="how often a head's guesses are right; a draft model has only the first rate",
    )


def _rate(given: str) -> float:
    if not 0 <= float(given) <= 0.99:
        raise argparse.ArgumentTypeError("give a number from 0 to 0.99")
    return float(given)


def pair_of(arguments: argparse.Namespace, temporary: Path) -> tuple[Path, Path | None]:
    """Writes the pair that a command asks for, and says that it is generated."""
    rates = AcceptRates(*(arguments.accept_rates or PAIRS[arguments.model].rates))
    print(
        f"The models are generated. A first guess is right {rates.first:.0%} of the time, "
        f"and a later one {rates.later:.0%}."
    )
    return write_pair(arguments.keep or temporary, arguments.model, rates)


def write_pair(folder: Path, name: str, rates: AcceptRates) -> tuple[Path, Path | None]:
    """Writes a target and any file that drafts for it. The target's replies depend on no rate."""
    pair, stem = PAIRS[name], name.removeprefix("generated:")
    rated = folder / f"{stem}-{rates.first}-{rates.later}.gguf"
    if pair.dflash:
        write = partial(drafts.write_dflash, shape=pair.dflash, target=pair.target, rates=rates)
    elif draft := pair.draft:
        write = partial(_write, shape=draft, changed=drafts.draft_model(draft, rates.first))
    else:
        head = drafts.mtp_head(pair.target, rates)
        return _unless_there(rated, partial(_write, shape=pair.target, changed=head)), None
    write_target = partial(_write, shape=pair.target, changed={})
    return _unless_there(folder / f"{stem}.gguf", write_target), _unless_there(rated, write)


def _unless_there(path: Path, write: Callable[[Path], Path]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".part")).replace(path)
    return path


def _write(path: Path, shape: ModelShape, changed: dict[str, Tensor]) -> Path:
    tables: dict[str, Tensor] = {
        "token_embd.weight": text.embedding_table(shape.vocabulary, text.embeddings(shape.width)),
        "output.weight": text.output_matrix(shape),
        "output_norm.weight": text.final_norm(shape.width, 1),
    }
    return weights.write_tensors(
        path, shape, weights.layers(shape) | tables | changed, text.TEMPLATE
    )
