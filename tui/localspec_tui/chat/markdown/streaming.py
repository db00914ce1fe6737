"""Markdown that streams in, at a cost for each frame that does not grow with its length."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from textual.strip import Strip

from localspec_tui.chat.lines import BLANK
from localspec_tui.chat.markdown import syntax
from localspec_tui.chat.markdown.renderer import MarkdownRenderer
from localspec_tui.chat.palette import Palette
from localspec_tui.safe import safe

_OPEN_LINES = 16
_OPEN_CHARACTERS = 1500
# A block of more lines stays as it was drawn in pieces, since one frame cannot draw it all.
_REDRAWN_LINES = 200
# So much of a line tells which block it belongs to.
_DECIDING_CHARACTERS = 300


@dataclass(frozen=True)
class _Block:
    """A top-level block or list item. `tight` drops the gap above it."""

    start: int
    source: str
    tight: bool


@dataclass
class _LongBlock:
    """A long open block, whose start is drawn for now in `lines`.

    `window` stands in for it: the few lines that give the rest its meaning, which take `skipped`
    lines to draw, and then the rest.
    """

    window: str
    lines: list[Strip] = field(default_factory=list)
    skipped: int = 0
    kept: int = 0


class StreamingMarkdown:
    """A renderer that never redraws a closed block, and draws a long open one in pieces."""

    def __init__(self, width: int, palette: Palette) -> None:
        self._width, self._renderer = width, MarkdownRenderer(palette)
        self._settled: list[Strip] = []
        self._read = 0
        self._rest = ""
        self._tight = True
        self._long: _LongBlock | None = None

    def render(self, text: str, finished: bool) -> list[Sequence[Strip]]:
        """Gives groups of lines, which are valid until the next call."""
        new, self._read = safe(text[self._read :]), len(text)
        self._rest += new
        if long := self._long:
            long.window += new
            blocks = _blocks(long.window)
            if not finished and not (blocks[1:] and _is_settled(blocks[1], long.window)):
                self._shorten(long)
                tail = self._render_source(long.window)[long.skipped :]
                return [self._settled, self._gap(self._tight), long.lines, tail]
            if len(long.lines) > _REDRAWN_LINES:
                tail = self._render_source(blocks[0].source)[long.skipped :]
                self._settled += [*self._gap(self._tight), *long.lines, *tail]
                self._rest = long.window[blocks[1].start :] if blocks[1:] else ""
                self._tight = bool(blocks[1:]) and blocks[1].tight
            self._long = self._renderer.widths = None
        return [self._settled, self._open_lines(finished)]

    def _open_lines(self, finished: bool) -> list[Strip]:
        rest, tight = self._rest, self._tight
        lines: list[Strip] = []
        for index, block in enumerate(_blocks(rest)):
            tight = block.tight if index else tight
            if index and _is_settled(block, rest):
                self._settled += lines
                lines, self._rest, self._tight = [], rest[block.start :], tight
            lines += [*self._gap(tight), *self._render_source(block.source)]
        if not finished and _is_long(self._rest):
            self._long, self._renderer.widths = _LongBlock(self._rest), {}
        return lines

    def _shorten(self, long: _LongBlock) -> None:
        window = long.window
        if not _is_long(window[long.kept :]):
            return
        last_line = window.rfind("\n") + 1
        if len(window) - last_line > _OPEN_CHARACTERS:
            cut = window.rfind(" ", -_DECIDING_CHARACTERS) + 1 or len(window)
            head = window[:cut] + "\n"
            indent = re.match(r"[ >]*", window[last_line:])
            tail = (indent[0][:20] if indent else "") + window[cut:]
        else:
            cut = window.find("\n", len(window[:last_line].rstrip())) + 1
            head, tail = window[:cut], window[cut:]
        if cut > long.kept:
            long.lines += self._render_source(head)[long.skipped :]
            context = _context(head)
            long.window, long.kept = context + tail, len(context)
            long.skipped = len(self._render_source(context))

    def _render_source(self, source: str) -> list[Strip]:
        return self._renderer.render_source(source, self._width)

    def _gap(self, tight: bool) -> list[Strip]:
        return [] if tight else [BLANK]


def _is_long(text: str) -> bool:
    return len(text) > _OPEN_CHARACTERS or text.count("\n") > _OPEN_LINES


def _is_settled(block: _Block, text: str) -> bool:
    """A line that is still being written may yet join the block above it."""
    return block.start <= text.rfind("\n") or len(text) - block.start > _DECIDING_CHARACTERS


def _blocks(text: str) -> list[_Block]:
    offsets = [0, *(found.end() for found in re.finditer("\n", text)), len(text)]
    blocks: list[_Block] = []
    previous = ""
    for token in syntax.blocks(text):
        item = token.type == "list_item_open" and token.level == 1
        if token.map and (item or (token.level == 0 and not token.type.endswith("list_open"))):
            start, end = offsets[token.map[0]], offsets[token.map[1]]
            tight = item and previous == "list_item_close" and not text.endswith("\n\n", 0, start)
            blocks.append(_Block(start, text[start:end], tight))
        previous = token.type
    return blocks


def _context(text: str) -> str:
    """The last line, and the first of everything that is open there."""
    lines = text.split("\n")[:-1]
    last = len(lines) - 1
    whole, starts = set(), {last}
    for token in syntax.blocks(text):
        if token.map and token.map[0] <= last < token.map[1]:
            if token.type == "table_open":
                whole |= {token.map[0], token.map[0] + 1}
            elif not token.type.endswith(("list_open", "tbody_open")):
                starts.add(token.map[0])
    return "".join(
        f"{lines[at] if at in whole else lines[at][:_DECIDING_CHARACTERS]}\n"
        for at in sorted(whole | starts)
    )
