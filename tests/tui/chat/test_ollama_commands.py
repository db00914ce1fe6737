"""What the users of `ollama run` type from habit."""

import pytest

from localspec_tui.chat import commands, ollama_commands
from tests.support.chatting import chatting


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("/list", "/model"),
        ("/set think", "/think on"),
        ("/set think high", "/set think high"),
        ("/set nothink", "/think off"),
        ("/set parameter  temperature 0.2", "/set temperature 0.2"),
        ("/set parameter num_gpu 20", "/set gpu_layers 20"),
        ("/set num_ctx 8192", "/set context 8192"),
        ("/set system One.\n  Two.", "/system One.\n  Two."),
        ("/rename system save", "/rename system save"),
    ],
)
def test_a_command_becomes_the_one_that_does_the_same(typed, meant):
    name, argument = ollama_commands.translate(*commands.parse(typed))
    assert f"/{commands.find(name).name} {argument}".strip() == meant


@pytest.mark.parametrize("text", ['"""Adds."""\nx = 1', 'x = """a', '"""a""" and """b"""'])
def test_quotes_in_code_are_text(text):
    assert (ollama_commands.is_open_quote(text), ollama_commands.unquoted(text)) == (False, text)


async def test_a_session_of_ollamas_is_typed_saved_and_loaded(says, asked):
    async with chatting(says("a", "b", "c")) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter('/set system """Be')
        await user.press(*'brief"""', "enter")
        for line in ("/set parameter num_predict 2", "/save terse", "/new", "/load terse", "/show"):
            await user.enter(line)
        await user.until("Set in this chat: max_tokens 2")
        await user.press(*'"""', "enter", "x", "enter", *'y"""', "enter")
        await user.until(lambda: user.thread == ["x\ny", "ab"])
    assert [message["content"] for message in asked[0][0]] == ["Be\nbrief", "x\ny"]
