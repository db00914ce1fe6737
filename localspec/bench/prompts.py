"""A prompt file is in Spec-Bench's format: JSON lines with `category` and `turns`."""

from dataclasses import dataclass
from pathlib import Path

from localspec.errors import OptionError
from localspec.text.jsonl import read_lines

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class BenchPrompt:
    """A BenchPrompt is one user message. Its `kind` is its category."""

    id: str
    kind: str
    text: str


def read_prompts(path: Path = BUILT_IN) -> list[BenchPrompt]:
    """Returns the first turn of each line."""
    prompts = []
    for line in read_lines(path):
        try:
            number, row = line.number, line.parsed()
        except OptionError as error:
            raise OptionError(f"Line {line.number} of {path}: {error}") from error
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
