"""Markdown as lines of styled text, at a cost that does not grow as a reply streams in."""

import functools
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, RenderableType
from rich.markdown import Markdown
from rich.padding import Padding
from rich.syntax import Syntax
from rich.theme import Theme
from textual.strip import Strip

from localspec_tui.chat.look import Look

# HTML and link definitions would vanish, so they stay text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("reference")
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_BLOCK_PARSER.disable(["reference", "inline", "text_join"], ignoreInvalid=True)
_OPEN_CODE_LINES = 8


@dataclass(frozen=True)
class _Block:
    """A top-level block or list item. `start` is its offset; `tight` drops the gap above it."""

    start: int
    source: str
    tight: bool = False
    code: str | None = None
    language: str = ""


class MarkdownLines:
    """Renders text that only ever grows. Blocks that can no longer change are not touched again."""

    def __init__(self, width: int, look: Look) -> None:
        self._width, self._look = width, look
        self._settled: list[Strip] = []
        self._offset = 0
        self._tight = False

    def render(self, text: str, finished: bool) -> list[Strip]:
        rest = text[self._offset :]
        blocks = _blocks(rest)
        # A line that is still being written may yet join the block above it.
        whole_lines = rest.rfind("\n")
        lines, tight, offset = list(self._settled), self._tight, self._offset
        for index, block in enumerate(blocks):
            tight = block.tight if index else tight
            if index and block.start <= whole_lines:
                self._settled, self._offset, self._tight = list(lines), offset + block.start, tight
            if lines and not tight:
                lines.append(Strip([]))
            lines += self._block(block, growing=not finished and block is blocks[-1])
        return lines

    def _block(self, block: _Block, growing: bool) -> list[Strip]:
        if block.code is None:
            return _prose(block.source, self._width, self._look)
        code = block.code.removesuffix("\n").split("\n")
        # An open fence is highlighted a few lines at a time, and once as a whole when it closes.
        size = _OPEN_CODE_LINES if growing else len(code)
        parts = ("\n".join(code[start : start + size]) for start in range(0, len(code), size))
        return [
            line for part in parts for line in _code(part, block.language, self._width, self._look)
        ]


def code_blocks(text: str) -> list[str]:
    """Exactly as written, without the fences."""
    tokens = _BLOCK_PARSER.parse(text)
    return [t.content.removesuffix("\n") for t in tokens if t.type in ("fence", "code_block")]


def to_lines(renderable: RenderableType, width: int, look: Look) -> list[Strip]:
    console = _console(look)
    options = console.options.update(width=max(width, 8), height=None)
    return [Strip(line) for line in console.render_lines(renderable, options, pad=False)]


def _blocks(text: str) -> list[_Block]:
    offsets = [0, *(found.end() for found in re.finditer("\n", text)), len(text)]
    blocks: list[_Block] = []
    previous: Token | None = None
    for token in _BLOCK_PARSER.parse(text):
        item = token.type == "list_item_open" and token.level == 1
        if token.map and (item or (token.level == 0 and not token.type.endswith("list_open"))):
            start, end = offsets[token.map[0]], offsets[token.map[1]]
            follows_item = item and previous is not None and previous.type == "list_item_close"
            tight = follows_item and not text.endswith("\n\n", 0, start)
            code = token.content if token.type in ("fence", "code_block") else None
            blocks.append(_Block(start, text[start:end], tight, code, token.info.strip()))
        previous = token
    return blocks


@functools.lru_cache(maxsize=256)
def _prose(source: str, width: int, look: Look) -> list[Strip]:
    markdown = Markdown("", code_theme=_code_theme(look), hyperlinks=False, justify="left")
    markdown.parsed = _PARSER.parse(source)
    for token in markdown.parsed:
        if token.tag == "h1":  # Rich would centre it.
            token.tag = "h2"
        for child in token.children or ():
            if child.type == "softbreak":
                child.type = "hardbreak"
    lines = to_lines(markdown, width, look)
    written = [index for index, line in enumerate(lines) if line.text.strip()]
    return lines[written[0] : written[-1] + 1] if written else []


@functools.lru_cache(maxsize=512)
def _code(code: str, language: str, width: int, look: Look) -> list[Strip]:
    syntax = Syntax(
        code + "\n",
        language.partition(" ")[0] or "text",
        theme=_code_theme(look),
        background_color=look.code_background,
        word_wrap=True,
    )
    padded = Padding(syntax, (0, 1), style=f"on {look.code_background}")
    return to_lines(padded, width, look)[:-1]


def _code_theme(look: Look) -> str:
    return "github-dark" if look.dark else "friendly"


@functools.lru_cache(maxsize=4)
def _console(look: Look) -> Console:
    styles = {f"markdown.h{level}": f"bold {look.accent}" for level in range(1, 7)}
    styles |= {f"markdown.{name}": look.accent for name in ("item.bullet", "item.number", "link")}
    styles |= {
        f"markdown.{name}": look.muted for name in ("block_quote", "hr", "link_url", "table.border")
    }
    styles["markdown.table.header"] = "bold"
    styles["markdown.code"] = f"{look.accent} on {look.code_background}"
    return Console(theme=Theme(styles), color_system="truecolor", markup=False, highlight=False)
