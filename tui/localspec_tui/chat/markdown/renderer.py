"""Draws whole blocks of Markdown."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from rich.syntax import Syntax
from rich.text import Text
from textual.strip import Strip

from localspec_tui.chat.lines import BLANK, filled, strip, wrap
from localspec_tui.chat.markdown import syntax
from localspec_tui.chat.palette import Palette
from localspec_tui.safe import safe

_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
_BETWEEN = " │ "
_CONTINUED = "↳ "
_NARROWEST_COLUMN = 4
_ROOM_TO_GROW = 2
Row = tuple[str, ...]


class MarkdownRenderer:
    """A renderer of blocks. While `widths` is set, each table keeps the widths of its columns."""

    def __init__(self, palette: Palette) -> None:
        self._palette = palette
        self._source: list[str] = []
        self.widths: dict[Row, tuple[int, ...]] | None = None

    def render_source(self, source: str, width: int) -> list[Strip]:
        self._source = source.split("\n")
        return self._stacked(SyntaxTreeNode(syntax.blocks(source)).children, width)

    def _stacked(self, nodes: Sequence[SyntaxTreeNode], width: int) -> list[Strip]:
        lines: list[Strip] = []
        for node in nodes:
            if lines and node.map and not self._source[node.map[0] - 1].strip("> \t"):
                lines.append(BLANK)
            lines += self._block(node, width)
        return lines

    def _block(self, node: SyntaxTreeNode, width: int) -> list[Strip]:
        palette = self._palette
        match node.type:
            case "paragraph":
                return _prose(node.children[0].content, "", width, palette)
            case "heading":
                return _prose(node.children[0].content, f"bold {palette.accent}", width, palette)
            case "bullet_list" | "ordered_list":
                return self._stacked(node.children, width)
            case "list_item":
                # A plus may be that of a diff.
                mark = f"{node.info}. " if node.info else "+ " if node.markup == "+" else "• "
                return self._beside(node, mark, " " * len(mark), width)
            case "blockquote":
                return self._beside(node, "▎ ", "▎ ", width)
            case "fence" | "code_block":
                assert node.map
                ended = node.map[1] - node.map[0] > len(node.content.splitlines()) + 1
                return _code(node.content, node.info.strip(), ended, width, palette)
            case "table":
                return list(self._table(node, width))
            case "hr":
                return [strip("─" * width, palette.faint)]
        return wrap(Text(node.content), width)

    def _beside(self, node: SyntaxTreeNode, first: str, later: str, width: int) -> list[Strip]:
        lines = self._stacked(node.children, width - len(first)) or [BLANK]
        marks = itertools.chain([first], itertools.repeat(later))
        return [
            Strip.join([strip(mark, self._palette.muted), line])
            for mark, line in zip(marks, lines, strict=False)
        ]

    def _table(self, node: SyntaxTreeNode, width: int) -> Iterator[Strip]:
        palette, heads = self._palette, node.children[0].children[0].children
        header = tuple(cell.children[0].content for cell in heads)
        assert node.map
        body = self._source[node.map[0] + 2 : node.map[1]]
        rows = [syntax.cells(line, len(header)) for line in body]
        room = width - len(_BETWEEN) * (len(header) - 1)
        wanted = [
            max(1, *(_inline(cell, palette).cell_len for cell in column))
            for column in zip(header, *rows, strict=True)
        ]
        if room < sum(min(each, _NARROWEST_COLUMN) for each in wanted):
            for row in rows or [("",) * len(header)]:
                for name, cell in zip(header, row, strict=True):
                    yield from wrap(
                        Text(": ").join(_inline(c, palette) for c in (name, cell)), width
                    )
                yield strip("─" * width, palette.faint)
            return
        widths = _shared(wanted, room)
        if self.widths is not None:
            roomy = _shared([each + _ROOM_TO_GROW for each in wanted], room)
            widths = self.widths.setdefault(header, roomy)
        right = tuple("right" in str(cell.attrs.get("style")) for cell in heads)
        yield from _row(header, "bold", widths, right, palette)
        yield strip("─┼─".join("─" * each for each in widths), palette.faint)
        for row in rows:
            yield from _row(row, "", widths, right, palette)


def _shared(wanted: list[int], room: int) -> tuple[int, ...]:
    """Narrow columns get what they want, and the others share the rest evenly."""
    widths = list(wanted)
    for done, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], room // (len(wanted) - done))
        room -= widths[column]
    return tuple(widths)


@functools.lru_cache(maxsize=1024)
def _row(
    cells: Row, style: str, widths: tuple[int, ...], right: tuple[bool, ...], palette: Palette
) -> list[Strip]:
    columns = [
        _prose(cell, style, width, palette) for cell, width in zip(cells, widths, strict=True)
    ]
    lines = []
    for pieces in itertools.zip_longest(*columns, fillvalue=BLANK):
        parts = []
        for piece, width, to_right in zip(pieces, widths, right, strict=True):
            gap = strip(" " * (width - piece.cell_length))
            parts += [strip(_BETWEEN, palette.faint), *((gap, piece) if to_right else (piece, gap))]
        lines.append(Strip.join(parts[1:]))
    return lines


@functools.lru_cache(maxsize=256)
def _prose(source: str, style: str, width: int, palette: Palette) -> list[Strip]:
    text = _inline(source, palette).copy()
    text.stylize_before(style)
    return wrap(text, width)


@functools.lru_cache(maxsize=4096)
def _inline(source: str, palette: Palette) -> Text:
    text, opened = Text(), []
    for token in syntax.spans(source):
        if token.nesting > 0:
            opened.append((len(text), token))
        elif token.nesting < 0:
            start, opener = opened.pop()
            text.stylize(_STYLES[opener.type.removesuffix("_open")], start)
            if opener.type == "link_open" and opener.markup != "autolink":
                text.append(f" ({safe(_destination(opener, 'href'))})", palette.muted)
        elif token.type == "image":
            text.append(safe(f"![{token.content}]({_destination(token, 'src')})"))
        elif token.type.endswith("break"):
            text.append("\n")
        else:
            # A character reference can spell a control character.
            text.append(safe(token.content), palette.accent if token.type == "code_inline" else "")
    return text


def _destination(token: Token, attribute: str) -> str:
    address, title = str(token.attrs[attribute]), token.attrs.get("title")
    return f'{address} "{title}"' if title else address


@functools.lru_cache(maxsize=64)
def _code(code: str, language: str, ended: bool, width: int, palette: Palette) -> list[Strip]:
    theme = "github-dark" if palette.dark else "xcode"
    highlighter = Syntax(
        "", language.partition(" ")[0] or "text", theme=theme, background_color=palette.tint
    )
    text = highlighter.highlight(code.removesuffix("\n") + "\n")
    text.right_crop(1)
    label = wrap(Text(language, palette.muted), width - 2)
    rows = text.split(allow_blank=True) if code else ()
    lines = label + [line for row in rows for line in _code_line(row, width - 2, palette)]
    if ended:
        lines.append(BLANK)
    return [filled(Strip.join([strip(" "), line]), width, palette.tint) for line in lines]


def _code_line(row: Text, width: int, palette: Palette) -> list[Strip]:
    """The rest of a long line is indented and marked, so that it cannot pass for a statement."""
    row.expand_tabs(4)
    if row.cell_len <= width:
        return wrap(row, width)
    indent = min(len(row) - len(row.plain.lstrip(" ")), max(0, width // 2))
    first, *rest = wrap(row[indent:], width - indent - len(_CONTINUED))
    margin, mark = strip(" " * indent), strip(_CONTINUED, palette.muted)
    return [Strip.join([margin, first]), *(Strip.join([margin, mark, line]) for line in rest)]
