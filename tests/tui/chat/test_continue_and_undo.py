"""Going on with a cut reply, and taking a message back."""

from localspec.text.input.default_templates import CHATML
from localspec_tui.chat.chat import Chat
from tests.support.chatting import chatting


def stored(user):
    return Chat.reopen(user.app.history, user.screen.chat.id).thread


async def test_a_cut_reply_goes_on_in_its_reasoning_and_after_a_reopening(says):
    """Each piece is one byte or a tag, so that the prompt's last token is the reply's."""
    path = says(
        *("<think>", "a", "b", "c", "</think>", "d", "e", "f"),
        special={"<think>": 4, "</think>": 4},
        template=CHATML + "{# </think> #}",
    )
    async with chatting(path) as user:
        await user.enter("/set max_tokens 3")
        await user.ask("Hi")
        assert "reached the length limit · /continue goes on" in user.sees
        assert (stored(user)[1].reasoning, stored(user)[1].content) == ("ab", "")
        await user.ask("/continue")
        assert (stored(user)[1].reasoning, stored(user)[1].content) == ("abc", "d")
    async with chatting(resume=True) as user:
        await user.ask("/continue")
        [_, reply] = stored(user)
        assert (reply.reasoning, reply.content, reply.finish) == ("abc", "def", "stop")
        assert ("● def" in " ".join(user.sees.split()), "/continue" in user.sees) == (True, False)
        await user.enter("/continue")
        await user.until("The model ended this reply itself")


async def test_a_reply_that_cannot_go_on_keeps_its_text_and_goes_on_in_a_larger_context(says):
    async with chatting(says("a", "b", loop=True, context=4096), context=256) as user:
        await user.ask("Hi")
        full = user.thread[1]
        await user.ask("/continue")
        assert stored(user)[1].content == full
        assert "/context sets that, and /continue goes on" in " ".join(
            user.screen.transcript.text.split()
        )
        await user.enter("/set max_tokens 4")
        await user.enter("/context 512")
        await user.until(lambda: user.app.loaded and user.app.loaded.context == 512)
        await user.ask("/continue")
        assert [m.content for m in stored(user)] == ["Hi", ("ab" * 256)[: len(full) + 4]]
        assert "maximum context" not in user.screen.transcript.text


async def test_half_a_character_is_written_again(says):
    async with chatting(says("a", b"\xc3", b"\xa9", "b")) as user:
        await user.enter("/set max_tokens 2")
        await user.ask("Hi")
        await user.enter("/set max_tokens")
        await user.ask("/continue")
        assert user.thread == ["Hi", "aéb"]


async def test_undo_hides_turns_from_the_model_and_loses_nothing(says, asked):
    async with chatting(says("ok")) as user:
        await user.ask("one")
        await user.ask("two")
        await user.enter("/undo")
        await user.until("Took back")
        assert (user.thread, "two" in user.sees) == (["one", "ok"], False)
        await user.enter("/undo")
        await user.until(lambda: not user.thread)
    async with chatting(resume=True) as user:
        assert user.thread == []
        await user.ask("three")
        assert [message["content"] for message in asked[-1][0]] == ["three"]
        assert [chat.title for chat in user.app.history.search()] == ["three"]
        await user.enter("/undo")
        await user.enter("/versions")
        await user.until("version 1: one")
        await user.press("up", "enter")
        await user.until(lambda: user.thread == ["one", "ok", "two", "ok"])
        assert len(stored(user)) == 4


async def test_a_found_chat_opens_at_its_match_even_in_an_old_version(says):
    async with chatting(says("ok", context=4096)) as user:
        chat = user.app.new_chat()
        for number in range(40):
            text = "Where do sea otters sleep?" if number == 4 else f"line {number}"
            chat.add(("user", "assistant")[number % 2], text)
        chat.take_back(2)
        await user.enter("/chats otter")
        await user.until("…do sea otters sleep?")
        await user.press("enter")
        await user.until("Where do sea otters sleep?")
        assert (len(user.thread), "line 39" in user.sees, len(stored(user))) == (40, False, 2)
