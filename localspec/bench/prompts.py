"""Benchmark prompts in Spec-Bench's format: JSON lines with `category` and `turns`."""

import json
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import OptionError
from localspec.text.files import Notify, read_text

OWN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class BenchPrompt:
    id: str
    kind: str
    text: str


def read_prompts(path: Path = OWN, notify: Notify = None) -> list[BenchPrompt]:
    """The first turn of each line."""
    prompts = []
    for number, line in enumerate(read_text(path, notify).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        match row:
            case {"turns": [str(text), *_]}:
                kind = str(row.get("category", "other"))
                prompts.append(BenchPrompt(str(row.get("question_id", number)), kind, text))
            case _:
                raise OptionError(
                    f'Line {number} of {path} is not like {{"category": "qa", "turns": ["Hi"]}}. '
                    "Give one such object a line."
                )
    if not prompts:
        raise OptionError(f"{path} has no prompts. Give one JSON object a line.")
    return prompts
