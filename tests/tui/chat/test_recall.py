import pytest

from localspec_tui.chat.recall import Recall
from tests.support.chatting import chatting


async def texts_after(user, *keys):
    texts = []
    for key in keys:
        await user.press(key)
        texts.append(user.screen.composer.text)
    return texts


async def test_recalling_loses_neither_the_new_message_nor_an_edit(says):
    async with chatting(says("ok")) as user:
        await user.ask("one")
        await user.ask("two")
        await user.press(*"new", "up", "!")
        assert await texts_after(user, "down", "up", "up", "up") == ["new", "two!", "one", "one"]
        await user.press("enter")
        assert await texts_after(user, *["up"] * 4) == ["one", "new", "two!", "two"]


async def test_up_passes_a_long_prompt_unless_the_cursor_has_moved_in_it(says):
    async with chatting(says("ok")) as user:
        await user.ask("one")
        await user.ask(long := "a\nb\nc")
        assert await texts_after(user, "up", "up", "down") == [long, "one", long]
        await user.press("ctrl+b", "up", "ctrl+f", "!")
        assert user.screen.composer.text == "a\nb!\nc"


@pytest.mark.parametrize(("left", "shown", "last"), [("two", "two!", "new"), ("one", "new", "one")])
def test_an_edit_goes_only_with_the_prompt_that_it_was_made_from(left, shown, last):
    recall = Recall(["one", "two"])
    recall.step(1, "new")
    assert recall.keep_only([left], "two!") == shown
    assert recall.step(1, shown) == last
