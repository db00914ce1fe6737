"""Printing for the commands. No text passes through a markup parser."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from localspec_tui.safe import safe


def say(text: object = "") -> None:
    print(safe(text), flush=True)


def say_wrapped(text: str, indent: str = "") -> None:
    """Breaks the line only at spaces, so that a name can be copied whole."""
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    say(wrapper.fill(safe(text)))


def tell(text: object) -> None:
    """Prints to stderr, which is for all that is not the command's result."""
    print(safe(text), file=sys.stderr, flush=True)


def json_text(value: object, **layout: Any) -> str:
    """Strict JSON, which has null in the place of NaN and the infinities."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, **layout)


def print_json(value: object) -> None:
    print(json_text(value, indent=2), flush=True)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never cut or wrapped, so that a name can be copied whole."""
    lines = [list(heads), *([safe(cell).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
