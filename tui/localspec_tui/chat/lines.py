"""Styled text as the lines that the transcript draws."""

from collections.abc import Sequence

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

BLANK = Strip([], 0)
_CONSOLE = Console(color_system="truecolor")


def strip(text: str, style: str = "") -> Strip:
    return Strip([Segment(text, Style.parse(style))])


def wrap(text: Text, width: int) -> list[Strip]:
    return [_drawn(line) for line in _wrapped(text, width)]


def one_line(text: Text, width: int) -> Strip:
    text = Text(" ").join(text.split())
    text.expand_tabs(1)
    text.truncate(max(width, 1), overflow="ellipsis")
    return _drawn(text)


def filled(line: Strip, width: int, background: str) -> Strip:
    style = Style(bgcolor=background)
    return line.extend_cell_length(width, style).apply_style(style)


class GrowingText:
    """Text that only ever grows, of which only the last line is wrapped again."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._settled: list[Strip] = []
        self._tail = Text()
        self.taken = 0

    def extend(self, text: Text, taken: int) -> list[Sequence[Strip]]:
        """`taken` is the caller's bookmark in its source."""
        self.taken = taken
        whole = self._tail + text
        *full, self._tail = _wrapped(whole, self._width)
        self._settled += map(_drawn, full)
        last = _drawn(self._tail)
        if whole.plain.endswith(" ") and not self._tail.plain.endswith(" "):
            self._tail.append(" ")
        return [self._settled, [last]]


def _wrapped(text: Text, width: int) -> list[Text]:
    """Rich's highlighter marks its text as not to be wrapped, which would cut long lines off."""
    width = max(width, 2)
    return list(
        text.wrap(_CONSOLE, width, justify="default", overflow="fold", tab_size=4, no_wrap=False)
    )


def _drawn(line: Text) -> Strip:
    base = _CONSOLE.get_style(line.style or "none")
    return Strip(Segment(s.text, base + s.style) for s in line.render(_CONSOLE) if s.text)
