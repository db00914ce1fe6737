"""Parses Markdown as models write it: mathematics, code names and HTML stay as they are."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_FORMULA = r"""
      \\\(.{1,500}?\\\) | \\\[.{1,500}?\\\] | \$\$.{1,500}?\$\$
    | \$(?=\S)[^$\n`]{1,500}(?<=\S)\$(?!\d)   # Not two prices.
"""
_VERBATIM = re.compile(
    _FORMULA
    + r"""
    # A backslash that hides no mark-up, with the rest of its path or regular expression.
    | (?: \\[^*_`|\#$~\n] | (?<=\b[A-Z]:)\\[_$~] ) (?: (?<=\S)(?:\\\S|[\w.+-]) )* (?<!_)
    # A product or a power. Scripts without spaces, from Thai on, have emphasis between letters.
    | (?<=[\w)\]}])(?<![_\u0e00-\uffff])\*+(?![\u0e00-\uffff])(?=[^\W_]|[({]|[-.]\d)
    | (?<![^\s/(])\*(?=[./),]) | \*\*/\*      # *.py, COUNT(*) and **/*.py.
    | \*args\b(?!\*) | \*\*kwargs\b(?!\*)
    | (?<=[\^_])\* | (?<=[)\]}])_(?=[{\w])    # x^*, and an index after a bracket.
    | __\w+?__(?!\w) | (?<=\w)\[              # __init__, and table[key](argument).
    """,
    re.VERBOSE | re.DOTALL,
)
# CommonMark refuses a colon before the closing stars, and the rest would pass for a power.
_STRONG_BEFORE_LETTER = re.compile(r"\*\*([^\W_]+|\w[\w ]{0,80}[:\uff1a\u3002])\*\*(?=[^\W\d_])")
_LITERAL = re.compile(_FORMULA + "| `[^`]+`", re.VERBOSE)
_DISPLAYS = {"$$": "$$", "\\[": "\\]", "\\begin{": "\\end{"}
_AFTER_A_SESSION = re.compile("$|```|~~~|#+ ")
# markdown-it drops all the text after a block at level 20. A list takes two levels.
_DEEPEST_LEVEL = 16
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<!": ">"} | {
    f"<{tag}": f"</{tag}>" for tag in ("pre", "script", "style", "textarea")
}


def _verbatim(state: StateInline, silent: bool) -> bool:
    if not (found := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _strong(state: StateInline, silent: bool) -> bool:
    if not (found := _STRONG_BEFORE_LETTER.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("strong_open", "strong", 1)
        state.push("text", "", 0).content = found[1]
        state.push("strong_close", "strong", -1)
    state.pos = found.end()
    return True


def _display(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula of several lines, which may look like lists or headings. A blank line ends it."""
    first = _line(state, start)
    opening = next((each for each in _DISPLAYS if first.startswith(each)), None)
    if not opening or _DISPLAYS[opening] in first[len(opening) :]:
        return False
    if not silent:
        last = start + 1
        while last < end and not state.isEmpty(last):
            last += 1
            if _DISPLAYS[opening] in _line(state, last - 1):
                break
        _push_as_written(state, start, last)
    return True


def _session(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Lines at Python's prompt with their output, which would pass for three quotations."""
    if not _line(state, start).startswith(">>> "):
        return False
    last = start + 1
    while last < end and state.sCount[last] >= state.blkIndent:
        if _AFTER_A_SESSION.match(_line(state, last)):
            break
        last += 1
    if not silent:
        _push_as_written(state, start, last)
    return True


def _push_as_written(state: StateBlock, start: int, last: int) -> None:
    token = state.push("as_written", "", 0)
    token.content, token.map = state.getLines(start, last, state.blkIndent, False), [start, last]
    state.line = last


def _unindented_code(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A fence in a list, whose code or end is not indented. CommonMark swaps code and prose."""
    opening = re.fullmatch("(`{3,})([^`]*)", _line(state, start))
    if not (opening and 0 < state.blkIndent <= state.sCount[start]):
        return False
    closing, first = re.compile(rf"{opening[1]}`*\s*"), state.skipEmptyLines(start + 1)
    last = next((at for at in range(first, end) if closing.fullmatch(_line(state, at))), end)
    outside = (at for at in range(first, min(last + 1, end)) if state.sCount[at] < state.blkIndent)
    at = next((at for at in outside if not state.isEmpty(at)), None)
    if at is None or at not in (first, last) or state.sCount[at] < 0:
        return False
    state.line = min(last + 1, end)
    token = state.push("fence", "code", 0)
    token.markup, token.info, token.map = opening[1], opening[2], [start, state.line]
    token.content = state.getLines(
        start + 1, last, min(state.sCount[first], state.sCount[start]), True
    )
    return True


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level >= _DEEPEST_LEVEL and paragraph(state, start, end, silent)


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        """An address is only shown, so it is not percent-encoded."""
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


def _parser() -> MarkdownIt:
    # HTML and link definitions would vanish, so they stay text.
    parser = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"])
    parser.disable("reference")
    parser.inline.ruler.before("escape", "verbatim", _verbatim)
    parser.inline.ruler.before("escape", "strong", _strong)
    parser.block.ruler.before("fence", "formula", _display, {"alt": ["paragraph"]})
    parser.block.ruler.before("fence", "session", _session, {"alt": ["paragraph"]})
    parser.block.ruler.before("fence", "unindented_code", _unindented_code)
    parser.block.ruler.before("blockquote", "too_deep", _too_deep)
    return parser


_INLINE = _parser()
_BLOCKS = _parser().disable(["inline", "text_join"], ignoreInvalid=True)


def blocks(text: str) -> list[Token]:
    """The text's blocks. The text inside them is left unparsed."""
    return _BLOCKS.parse(text)


def spans(text: str) -> list[Token]:
    return _INLINE.parseInline(text)[0].children or []


def cells(line: str, count: int) -> tuple[str, ...]:
    """Markdown drops a row's cells beyond the header's. Here they join the last."""

    def split(row: str) -> list[str]:
        parts = escapedSplit(row.lstrip("> \t").rstrip().removeprefix("|"))
        return parts if parts[-1] else parts[:-1]

    if len(parts := split(line)) > count:  # A bar in a formula or in code has split a cell.
        parts = split(_LITERAL.sub(lambda found: re.sub(r"\\?\|", r"\\|", found[0]), line))
    parts += [""] * (count - len(parts))
    return tuple(part.strip() for part in (*parts[: count - 1], "|".join(parts[count - 1 :])))


def code_blocks(text: str) -> list[str]:
    """The code blocks exactly as written, without their fences."""
    return [t.content.removesuffix("\n") for t in blocks(text) if t.type in ("fence", "code_block")]


def closed(text: str) -> str:
    """The text with any open block ended, so that it cannot swallow what follows it in a file."""
    last = MarkdownIt("commonmark").parse(f"{text}\n\n# Next")[-1]
    if last.type == "fence":
        ends = [last.markup]
    elif last.type == "html_block":
        start = last.content.lstrip().lower()
        ends = [end for opening, end in _HTML_ENDS.items() if start.startswith(opening)]
    else:
        return text
    return "\n".join([text.removesuffix("\n"), *ends[:1]])
