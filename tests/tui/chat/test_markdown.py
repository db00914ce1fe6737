from hypothesis import given
from hypothesis import strategies as st

from localspec_tui.chat.look import Look
from localspec_tui.chat.markdown import MarkdownLines

LOOK = Look(True, *["#808080"] * 6)
PARTS = [
    "text",
    "\n",
    "\n\n",
    "- ",
    "1. ",
    "```",
    "# ",
    "    ",
    "> ",
    "| a | b |",
    "|-|-|",
    "**",
    "-",
]


def shown(lines):
    return [line.text.rstrip() for line in lines]


@given(st.lists(st.sampled_from(PARTS), max_size=14))
def test_streaming_ends_as_the_whole_text_renders(parts):
    streamed, text = MarkdownLines(40, LOOK), ""
    for part in parts:
        text += part
        streamed.render(text, finished=False)
    assert shown(streamed.render(text, True)) == shown(MarkdownLines(40, LOOK).render(text, True))


def test_nothing_that_was_written_disappears():
    text = "<div>a</div>\n\n[x]: y\n\n1. one\n2. two\n\n```\n\nfirst\n\nlast\n```"
    assert shown(MarkdownLines(40, LOOK).render(text, True)) == [
        *("<div>a</div>", "", "[x]: y", "", " 1 one", " 2 two", ""),
        *("", " first", "", " last"),
    ]
