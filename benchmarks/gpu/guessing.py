"""The stages that race speculation with llama-server's, on models that guess 75% rightly.

The argument is `models`, which writes them, and then `head` or `draft`.
"""

import dataclasses
from pathlib import Path

from benchmarks import guessable, heads
from benchmarks.gpu import pairs
from benchmarks.gpu.workplace import Workplace
from localspec.bench.summary import OURS, PLAIN, decoding, ratio

_HYBRID, (_TARGET, _DRAFT) = "Qwen3.5-9B", pairs.PAIRS["qwen3"]
_SHAPES = {_HYBRID: heads.SHAPES[_HYBRID]} | pairs.PAIRS["qwen3"]
_SMALL = {"width": 1024, "ffn_width": 256, "heads": 2, "kv_heads": 1, "vocabulary": 16_384}


def _path(place: Workplace, name: str) -> Path:
    return place.folder / f"models/{name}-guessable{'-small' * place.small}.gguf"


def _write(place: Workplace) -> None:
    (place.folder / "models").mkdir(exist_ok=True)
    for name, shape in _SHAPES.items():
        if place.small:
            shape = dataclasses.replace(shape, layers=1 if name == _DRAFT else 4, **_SMALL)
        (guessable.draft if name == _DRAFT else guessable.target)(_path(place, name), shape)


def run(place: Workplace, part: str) -> None:
    if part == "models":
        _write(place)
        return
    if part == "head":
        title, kind = f"{_HYBRID} with its MTP head", "draft-mtp"
        target, draft = _path(place, _HYBRID), None
    else:
        title, kind = f"{_TARGET} with {_DRAFT}", "draft-simple"
        target, draft = _path(place, _TARGET), _path(place, _DRAFT)
    count, tokens, lengths = (2, 16, (2,)) if place.small else (5, 128, (2, 3, 5))
    commands = {OURS: heads.ours(target, draft or "auto"), PLAIN: heads.ours(target, "none")}
    settings = heads.speculative(kind, lengths, [7])
    settings.append(f"--spec-type {kind} --spec-draft-n-max 3 --backend-sampling")
    commands |= heads.peers(place.llama_server, target, draft, settings)
    # One at a time, since a laptop's card has no room for more.
    trials = heads.race(commands, guessable.prompts(count), tokens, crowd=1)
    print(f"## Speculation: {title}\n")
    print(f"**The models are generated**, and guess {guessable.RIGHT:.0%} rightly.\n")
    heads.print_table(trials)
    print(f"Over our plain decoding: {ratio(trials, OURS, PLAIN, decoding)}")
