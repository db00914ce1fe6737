import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.text import Text

from localspec_tui.chat.lines import GrowingText, wrap
from localspec_tui.chat.markdown import syntax
from localspec_tui.chat.markdown.streaming import StreamingMarkdown
from localspec_tui.chat.palette import Palette

PALETTE = Palette(True, *["#808080"] * 9)
PARTS = ["text", "\n", "\n\n", "- ", "1. ", "```", "# ", "    ", "> ", "**", "-", "$$"]
PARTS += ["1. Do:\n   ```\n", "| a | b |", "|-|-|", "line\n" * 20, "word " * 320]
LONG = {
    "table": ("| n | word |\n|-|-|\n", "| {} | w |\n"),
    "code": ("```python\n", "x = {}\n\n"),
    "code in a list": ("1. Do:\n   - this\n     ```\n", "     x = {}\n"),
    "inner list": ("- all\n", "  - item {}\n"),
    "quote": ("", "> line {}\n"),
    "lines": ("", "line {}\n"),
    "one line": ("# Title\n", "a long word {} and so on "),
    "paragraphs": ("", "Text {}.\n\n"),
    "formula": ("$$\n", "+ x_{}\n"),
}


def shown(runs):
    return [line.text.rstrip() for run in runs for line in run]


def whole(text, width=40):
    return StreamingMarkdown(width, PALETTE).render(text, True)


@settings(max_examples=50)
@given(st.lists(st.sampled_from(PARTS), max_size=10))
def test_streaming_ends_as_the_whole_text_renders(parts):
    streamed, text = StreamingMarkdown(120, PALETTE), ""
    for part in parts:
        text += part
        streamed.render(text, finished=False)
    assert shown(streamed.render(text, True)) == shown(whole(text, 120))


@pytest.mark.parametrize("kind", LONG)
def test_a_frame_parses_no_more_of_a_long_reply_and_shows_all_of_it(kind, monkeypatch):
    sizes, parse = [], syntax.blocks
    monkeypatch.setattr(syntax, "blocks", lambda text: sizes.append(len(text)) or parse(text))
    streamed, (text, line) = StreamingMarkdown(40, PALETTE), LONG[kind]
    most = []
    for number in range(1000, 1400):
        text += line.format(number)
        if number % 7 == 6:
            lines = shown(streamed.render(text, finished=False))
        if number % 200 == 199:
            most.append(max(sizes))
    assert most[1] < 1.3 * most[0] < len(text) * 0.6
    assert re.findall(r"\d{4}", "\n".join(lines)) == [str(n) for n in range(1000, 1400)]
    if kind not in ("table", "one line"):
        assert lines == shown(whole(text))
    sizes.clear()
    ended = shown(streamed.render(text + "\n\nEnd", finished=True))
    assert max(sizes) < 1.3 * most[0]
    assert (ended[: len(lines) - 1], ended[-1].strip()) == (lines[:-1], "End")


@pytest.mark.parametrize("indent", ["", "   "])
def test_a_fence_in_a_list_may_have_its_code_or_its_end_at_the_margin(indent):
    item = f"1. Try:\n   ```python\n{indent}if a:\n{indent}    b()\n```\n\n"
    text = item * 2 + "**Done**"
    assert syntax.code_blocks(text) == ["if a:\n    b()"] * 2
    streamed = StreamingMarkdown(40, PALETTE)
    for length in range(len(text)):
        streamed.render(text[:length], finished=False)
    lines = shown(streamed.render(text, finished=True))
    assert (lines, lines[-1]) == (shown(whole(text)), "Done")


def test_nothing_that_was_written_disappears():
    text = "<div>a</div>\n\n[x]: y\n\n1. one\n2. two\n\n```\n\nfirst\n\nlast\n```"
    assert shown(whole(text)) == [
        *("<div>a</div>", "", "[x]: y", "", "1. one", "2. two", ""),
        *("", "", " first", "", " last", ""),
    ]


@pytest.mark.parametrize(
    "text",
    [
        r"\(a_1 + b_1\) and $\{x\}\,y$ and 2*3*4",
        r"$a*b$ or $c*d$, \[ x_{1} \\ y_{2} \]",
        "x**2 + y**2, (a+b)*(c+d)*e, z^* + w^*",
        r"f(x)_1 + g(x)_2, __init__, C:\.cache, t[k](x)",
        "2*π*r*h, θ*λ*μ, x²*y²*z and 3*.5*.2",
        "*.py and *.txt, src/*/x/*/y, **/*.c or **/*.h",
        "SELECT *, COUNT(*), SUM(*) with *args and **kwargs, or f(*args, **kwargs)",
        "$$\na\n=\n- b *c*\n$$",
        "\\begin{cases}\n1. \\\\\n+ 2\n\\end{cases}",
    ],
)
def test_mathematics_is_shown_as_written(text):
    assert "\n".join(shown(whole(text, 80))) == text


@pytest.mark.parametrize(
    ("text", "drawn"),
    [
        (r"\\server\share\_old\a.txt, C:\_old and D:\x\$RECYCLE.BIN", None),
        (r"\d+\.\* and \w\|\$", None),
        (r"**C:\Users** and snake\_case", r"C:\Users and snake_case"),
        (">>> x = [1]\n>>> x * 2\n[1, 1]", None),
        (">>> f()\n## Next", ">>> f()\n\nNext"),
        ("1. Run:\n   >>> 1+1\n   2\n2. **Go**", "1. Run:\n   >>> 1+1\n   2\n2. Go"),
        (r"_see C:\Users\me_ now", r"see C:\Users\me now"),
        ("+ added", None),
        ('[a](https://a.jp/日本語 "Title")', 'a (https://a.jp/日本語 "Title")'),
        ("<https://a.jp/%E6%97%A5>", "https://a.jp/%E6%97%A5"),
    ],
)
def test_paths_patterns_and_addresses_keep_their_meaning(text, drawn):
    assert "\n".join(shown(whole(text, 80))) == (drawn or text)


@pytest.mark.parametrize(("indent", "mark"), [("  ", "- "), ("   ", "1. "), ("> ", "")])
def test_no_depth_of_nesting_hides_text(indent, mark):
    levels = "".join(f"{indent * depth}{mark}level {depth}\n" for depth in range(30))
    lines = shown(whole(f"{levels}\nEnd", 120))
    assert re.findall(r"level (\d+)", "\n".join(lines)) == [str(depth) for depth in range(30)]
    assert lines[-1] == "End"


def test_emphasis_is_still_styled():
    [line] = whole(r"$5 for **strong**, $6 for *slanted* \*")[1]
    assert line.text == "$5 for strong, $6 for slanted *"
    assert [s.text for s in line if s.style.bold or s.style.italic] == ["strong", "slanted"]


@pytest.mark.parametrize(
    ("text", "styled"),
    [
        ("**A**rtificial **I**ntelligence, 2**n**m", ["A", "I"]),
        ("这是**重点**内容 **注意\uff1a**这里 *好*的", ["重点", "注意\uff1a", "好"]),
        (
            "**Take note:**this, **.env**, *(one)*, **/help**",
            ["Take note:", ".env", "(one)", "/help"],
        ),
        ("**args** and *args*, *été*.", ["args", "args", "été"]),
    ],
)
def test_emphasis_may_touch_letters_and_signs(text, styled):
    [line] = whole(text, 80)[1]
    assert [s.text for s in line if s.style.bold or s.style.italic] == styled


@pytest.mark.parametrize("cell", ["$|x|$", r"\(P(a|b)\)", "`a | b`"])
def test_a_bar_in_a_formula_or_in_code_stays_in_its_cell(cell):
    row = shown(whole(f"| a | b |\n|-|-|\n| {cell} | $5 |"))[-1]
    assert row.split(" │ ") == [cell.strip("`"), "$5"]


def test_a_character_reference_cannot_spell_an_escape():
    assert shown(whole("a&#12;&#27;[2J")) == ["a␌\ufffd[2J"]


@pytest.mark.parametrize(("columns", "width"), [(3, 72), (3, 20), (25, 72)])
def test_every_letter_of_a_table_is_on_the_screen(columns, width):
    cells = [chr(ord("A") + column) * 40 for column in range(columns + 1)]
    lines = shown(whole(f"{'|h' * columns}|\n{'|-' * columns}|\n|{'|'.join(cells)}|", width))
    assert ["".join(lines).count(cell[0]) for cell in cells] == [40] * len(cells)
    assert max(map(len, lines)) <= width


def test_a_long_line_of_code_goes_on_below_its_indent():
    assert shown(whole("```python\nif a:\n\tcall(first, second, third)\n```", 24))[1:-1] == [
        " if a:",
        "     call(first,",
        "     ↳ second, third)",
    ]


@settings(max_examples=50)
@given(
    st.sampled_from(["{}", "# {}", "> {}", "- `{}`", "    {}", "```python\n{}\n```", "$$\n{}\n$$"]),
    st.lists(st.sampled_from(["Z", "Z" * 50, "Z漢字", " ", " " * 30, "\t"]), max_size=12),
    st.integers(12, 60),
)
def test_no_kind_of_block_cuts_a_long_line_off(block, parts, width):
    text = block.format("".join(parts))
    drawn = [line.crop(0, width) for run in whole(text, width) for line in run]
    assert "".join(shown([drawn])).count("Z") == text.count("Z")


@given(st.lists(st.sampled_from(["one ", "three", " ", "\n", "é", "漢字"]), max_size=30))
def test_growing_text_loses_and_joins_nothing(parts):
    growing, runs = GrowingText(12), []
    for part in parts:
        runs = growing.extend(Text(part), 0)
    expected = shown([wrap(Text("".join(parts)), 12)])
    assert "".join(shown(runs)).replace(" ", "") == "".join(expected).replace(" ", "")
    assert len(" ".join(shown(runs)).split()) >= len("".join(parts).split())


def test_a_session_does_not_swallow_the_fence_after_it():
    assert syntax.code_blocks(">>> f()\n```\na\n\nb\n```\nDone") == ["a\n\nb"]


def test_code_keeps_its_start_where_lists_leave_it_no_room():
    assert re.sub("[^a-c]", "", "".join(shown(whole("- " * 6 + "    abc", 10)))) == "abc"
