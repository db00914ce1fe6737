"""A chat that outgrows its context goes on, and shows where the model's memory starts."""

import re

import pytest

import localspec
from localspec.settings.values import ChatSettings, Defaults
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.entries import MemoryMark, Turn
from localspec_tui.chat.message import Call
from tests.support.chatting import chatting


@pytest.fixture
def prompts(monkeypatch):
    """The text that the model was given for each reply."""
    texts, start = [], localspec.Model._reply

    def noted(model, prompt, options, label="", prefill_only=False):
        if not prefill_only:
            texts.append(model.detokenize(prompt.tokens))
        return start(model, prompt, options, label, prefill_only)

    monkeypatch.setattr(localspec.Model, "_reply", noted)
    return texts


def question(number):
    return f"Q{number}. " + "x" * 40


async def remembered(user):
    """The questions below the mark, or all of them if there is none."""
    await user.settled()
    entries = user.screen.transcript.entries
    marks = [at for at, entry in enumerate(entries) if isinstance(entry, MemoryMark)]
    assert len(marks) <= 1
    turns = (entry for entry in entries[sum(marks) :] if isinstance(entry, Turn))
    return re.findall(r"Q\d+", " ".join(turn.message.content for turn in turns))


def given(prompts):
    return re.findall(r"Q\d+", prompts[-1])


async def test_the_mark_moves_as_turns_are_dropped_and_follows_the_thread(says, prompts):
    async with chatting(says("ok"), context=400) as user:
        await user.enter("/system Be brief")
        starts = set()
        for number in range(10):
            await user.ask(question(number))
            assert await remembered(user) == given(prompts)
            assert "dropped" not in user.screen.transcript.text
            starts.add(given(prompts)[0])
        assert (len(starts) > 2, user.thread[1::2]) == (True, ["ok"] * 10)
        assert "memory starts here" in user.screen.transcript.text
        assert f"{20 - 2 * len(given(prompts))} messages left out" in user.sees
        long_thread = given(prompts)

        await user.press("ctrl+g")
        await user.until("Edit which")
        await user.press("home", "down", "enter")
        await user.ask(question(99))
        assert await remembered(user) == given(prompts) == ["Q0", "Q99"]
        assert "left out" not in user.sees

        await user.enter("/versions")
        await user.until("version 1: Q1")
        await user.press("enter")
        assert await remembered(user) == long_thread


@pytest.mark.parametrize("reads_ahead", [True, False])
async def test_the_mark_is_right_after_reopening_and_reloading(says, prompts, reads_ahead):
    path, defaults = says("ok", context=2048), Defaults(read_ahead=reads_ahead)
    async with chatting(path, context=300) as user:
        for number in range(5):
            await user.ask(question(number))
    async with chatting(path, resume=True, defaults=defaults, context=300) as user:
        await user.until("left out")
        assert await remembered(user) == given(prompts)
        for context, count in ((2048, 5), (48, 0)):
            await user.enter(f"/context {context}")
            await user.until(lambda: user.app.loaded and user.app.loaded.context == context)  # noqa: B023
            assert len(await remembered(user)) == count


async def test_tool_results_and_refused_messages_do_not_shift_the_mark(says, prompts):
    async with chatting(says("ok", context=2048), context=2048) as user:
        chat = Chat(user.app.history, ChatSettings("Be brief"))
        for number in range(8):
            chat.add("user", "never answered")
            chat.add("assistant", "")
            chat.add("user", question(number))
            chat.add("assistant", "").calls = [Call(id, "add", "{}", "done", "5") for id in "abc"]
            chat.add("assistant", "Five.")
        user.screen.open(chat)
        await user.enter("/context 2047")  # So that the load ends after the message is sent.
        await user.ask(question(8))
        assert await remembered(user) == given(prompts)
        assert 1 < len(given(prompts)) < 8


async def test_a_chat_that_is_too_long_is_still_read_ahead(says):
    async with chatting(says("ok"), context=400) as user:
        await user.until(lambda: user.app.loaded)
        for number in range(8):
            user.screen.chat.add("user", question(number))
            user.screen.chat.add("assistant", "ok")
        await user.pause_after_typing(question(8))
        await user.ask(question(8))
        stats = user.screen.stream.stats
        assert stats.prompt_tokens - stats.cached_tokens < 5


@pytest.mark.parametrize("by", ["a reply", "reading ahead"])
async def test_growth_is_told_and_the_status_line_follows_it(says, typing_pause, monkeypatch, by):
    events, growing = localspec.Reply.aevents, []

    async def with_growth(reply):
        if growing:
            monkeypatch.setattr(localspec.Model, "device", growing.pop())
            yield localspec.Notice("Some layers moved to the CPU.")
        async for event in events(reply):
            yield event

    monkeypatch.setattr(localspec.Reply, "aevents", with_growth)
    async with chatting(says("ok"), defaults=Defaults(read_ahead=by != "a reply")) as user:
        await user.until(lambda: user.app.loaded)
        growing.append("GPU, 1 of 2 layers")
        await (user.ask("Hi") if by == "a reply" else user.press("H"))
        await user.until("GPU, 1 of 2 layers")
        assert ("Some layers moved" in user.sees) == (by == "a reply")


async def test_with_no_flag_the_context_grows_and_no_turn_is_dropped(says, prompts, monkeypatch):
    monkeypatch.setattr("localspec.loading.load_plan.CONTEXTS", (512,))
    async with chatting(says("ok", context=4096)) as user:
        await user.until(lambda: user.app.loaded)
        first_size = user.app.model_host._model._engine.target.size
        for number in range(3):
            await user.ask(question(number) + "x" * (first_size // 4))
        assert await remembered(user) == given(prompts) == ["Q0", "Q1", "Q2"]
        stats = user.screen.stream.stats
        assert stats.prompt_tokens > first_size > stats.cached_tokens > first_size // 2
        assert f"context {(stats.prompt_tokens + stats.tokens) / 4096:.0%}" in user.sees
