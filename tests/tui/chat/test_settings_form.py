from localspec.settings.values import CHAT_OPTIONS
from tests.support.chatting import chatting


async def test_the_form_fits_a_small_terminal_and_keeps_a_list(says):
    async with chatting(says("a ")) as user:
        await user.enter('/set dry_sequence_breakers ["\\n", "User:"]')
        await user.until("dry_sequence_breakers is now")
        await user.enter("/settings")
        await user.until("Settings of this chat")
        await user.press("tab", *"-1", "ctrl+s")
        await user.until("temperature must be")
        assert {*CHAT_OPTIONS, "Settings", "discard"} <= set(user.sees.split())
        await user.press("home", "delete", "enter")
        await user.until(lambda: "temperature" in user.screen.chat.settings.options)
        assert user.screen.chat.settings.options["dry_sequence_breakers"] == ["\n", "User:"]


async def test_the_form_explains_the_field_that_has_the_focus(says):
    async with chatting(says("a ")) as user:
        await user.press("f5")
        await user.until("An empty field has the default")
        assert "None" not in user.sees
        await user.press("tab", *"-1", "enter")
        await user.until("temperature must be")
        await user.press("tab")
        await user.until(f"top_k: {CHAT_OPTIONS['top_k'].help}")
        await user.press("shift+tab")
        await user.until("temperature must be")
        await user.press("home", "delete")
        await user.until(f"temperature: {CHAT_OPTIONS['temperature'].help}")
