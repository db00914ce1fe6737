"""What the chat and the server keep of the API's speed, and how quickly the chat responds.

The real commands run in a pseudo-terminal and over HTTP, in a state folder of their own.
"""

import argparse
import asyncio
import contextlib
import os
import re
import shutil
import sqlite3
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import openai

import localspec
from localspec.bench.prompts import read_prompts
from localspec_registry import folders, library
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.entries import Turn
from localspec_tui.chat.history import History, history_path
from localspec_tui.chat.model_thread import Job
from localspec_tui.chat.stream import Stream
from localspec_tui.settings.values import ChatSettings, Defaults, settings_path
from tests.support import tiny
from tests.support.chatting import chatting
from tests.support.processes import free_port, started
from tests.support.terminal import Terminal, terminal

TOKENS = 64
PROMPTS = [prompt.text for prompt in read_prompts()]
Pair = tuple[Path, Path]


def usage_of(window: Terminal, message: str) -> tuple[float, float]:
    """Sends a message, and gives the tokens a second and first-token time that the chat stores."""
    with contextlib.closing(sqlite3.connect(history_path())) as database:
        [(earlier,)] = database.execute("SELECT coalesce(max(id), 0) FROM messages")
        window.type(f"\x1b[200~{message}\x1b[201~\r" if message else "\r")
        query = "SELECT usage FROM messages WHERE id > ? AND finish != ''"
        while not (rows := database.execute(query, (earlier,)).fetchall()):
            time.sleep(0.1)
            window.read()
    figures = re.search(r"([\d.]+) tok/s.*first token ([\d.]+)", rows[0][0])
    assert figures, rows
    return float(figures[1]), float(figures[2])


def new_chat(window: Terminal) -> None:
    window.type("\x0e")
    time.sleep(0.3)


def api_speed(model: localspec.Model, prompt: str, **options) -> float:
    reply = model.chat(prompt, temperature=0, **options)
    reply.text()
    return reply.stats.tokens_per_second


def compare(label: str, ours: Callable[[str], float], api: Callable[[str], float]) -> None:
    ratios = []
    for number, prompt in enumerate(PROMPTS[:8]):
        speeds = {run: run(prompt) for run in (ours, api)[:: -1 if number % 2 else 1]}
        ratios.append(speeds[ours] / speeds[api])
    margin = 2.36 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"{label}: {statistics.geometric_mean(ratios):.0%} ± {margin:.0%} of the API", flush=True)


def configure(**options: object) -> None:
    lines = (f"{name} = {value!r}" for name, value in options.items())
    settings_path().write_text("\n".join(["read_ahead = false", "[chat]", *lines]))


def chat_speed(pair: Pair) -> None:
    configure(temperature=0, max_tokens=TOKENS)
    with localspec.load(*pair) as model, terminal("chat", pair[0], "--draft", pair[1]) as window:
        window.until("context")

        def in_chat(prompt: str) -> float:
            new_chat(window)
            return usage_of(window, prompt)[0]

        compare("Chat", in_chat, lambda prompt: api_speed(model, prompt, max_tokens=TOKENS))


def code_block_speed(pair: Pair) -> None:
    """A generated model writes the block, a line at each pass."""
    with localspec.load(pair[0], None) as real:
        wanted = real.cost_curve()[0]
    lines = [f"total_{n} = scale(values[{n}], 'item') + {n}  # line\n" for n in range(300)]
    with tempfile.TemporaryDirectory() as folder:
        path = tiny.scripted_model(
            Path(folder, "code.gguf"), ["```python\n", *lines], context=1024, hidden=1 << 17
        )
        configure(temperature=0, speculation="off")
        with localspec.load(path, None) as model, terminal("chat", path) as window:
            window.until("context")
            cost = model.cost_curve()[0]
            ratios = []
            for _ in range(3):
                new_chat(window)
                ratios.append(usage_of(window, "Go")[0] / api_speed(model, "Go", speculation="off"))
    print(
        f"Chat in a 300-line code block: {', '.join(f'{share:.0%}' for share in ratios)} of the "
        f"API, at {cost * 1e3:.0f} ms a line; the real model takes {wanted * 1e3:.0f} ms a token"
    )


def server_speed(pair: Pair) -> None:
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    with (
        localspec.load(*pair) as model,
        started("serve", pair[0], "--draft", pair[1], "--port", port) as server,
    ):
        server.stderr.readline()

        def timed(pieces) -> float:
            """Both sides by the reader's clock, from the first piece of text to the last."""
            arrivals = [(time.perf_counter(), piece) for piece in pieces if piece]
            return sum(len(piece) for _, piece in arrivals[1:]) / (arrivals[-1][0] - arrivals[0][0])

        def served(prompt: str) -> float:
            messages = [{"role": "user", "content": prompt}]
            chunks = client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=TOKENS, stream=True
            )
            return timed(chunk.choices[0].delta.content for chunk in chunks)

        compare("Server", served, lambda p: timed(model.chat(p, temperature=0, max_tokens=TOKENS)))


def reading_ahead(pair: Pair) -> None:
    configure(max_tokens=2)
    with localspec.load(pair[0], None) as model:
        words = " ".join(PROMPTS * 2).split()
        count = next(n for n in range(999) if len(model.tokenize(" ".join(words[:n]))) >= 400)
    with terminal("chat", pair[0], "--draft", pair[1]) as window:
        window.until("context")
        waited = 0.0
        for mode in ("off", "on"):
            new_chat(window)
            window.type(f"/readahead {mode}\r")
            window.until(f"Reading ahead is {mode}")
            window.type(f"\x1b[200~{mode}: {' '.join(words[:count])}\x1b[201~")
            # The pause leaves both models time to read, on a machine of any speed.
            send_at = time.perf_counter() + 2 + 1.5 * waited
            while (began := time.perf_counter()) < send_at:
                time.sleep(0.1)
                window.read()
            usage_of(window, "")
            waited = time.perf_counter() - began
            print(f"Reading ahead {mode}: two tokens {waited:.2f} s after Enter")


def responsiveness(pair: Pair) -> None:
    def seconds_until(text: str, *arguments: object) -> float:
        began = time.perf_counter()
        with terminal("chat", pair[0], *arguments) as window:
            window.until(text)
            return time.perf_counter() - began

    first = statistics.median(seconds_until("Message, or /") for _ in range(5))
    print(f"First screen: {first:.2f} s")
    history = History(history_path())
    for number in range(10_000):
        chat = Chat(history, ChatSettings())
        for turn, role in enumerate(("user", "assistant") * 2):
            chat.add(role, f"{PROMPTS[(number + turn) % len(PROMPTS)]} case{number}")
    for words in ("the", "python function", "case7777", "a"):
        seconds = min(timeit.repeat(lambda words=words: history.search(words), number=1, repeat=3))
        print(f"Search of 10,000 chats for {words!r}: {seconds:.3f} s")
    chat = Chat(history, ChatSettings())
    for number in range(500):
        chat.add("user", PROMPTS[number % len(PROMPTS)])
        chat.add("assistant", f"**Yes.**\n\n```python\nprint({number})\n```\n\nReply {number}.")
    opened = statistics.median(seconds_until("Reply 499.", "--continue") for _ in range(5))
    print(f"From the command to the end of a chat of 1,000 messages: {opened:.2f} s")


GROWING = {
    "paragraphs": ("", "Paragraph {0} has a **few** words, and `code` as well.\n\n"),
    "one paragraph": ("", "Sentence {0} has a **few** words, and no line ever ends. "),
    "a table": ("| Row | Name | Note |\n|--|--|--|\n", "| {0} | item {0} | a **few** words |\n"),
    "code": ("```python\n", "total_{0} = scale(values[{0}], 'item')  # line\n"),
    "an inner list": ("1. All of them:\n", "   - item {0} has a few words\n"),
    "open reasoning": ("", "Thought {0} has a few words. "),
    "by source": ("", "Line {0} has a few words.\n"),
}
LENGTHS, FRAMES = (20, 200, 2000), 32


def frame_cost(pair: Pair) -> None:
    """The screen's processor time for a frame that adds a line, saving included. No model runs."""

    async def costs(user, kind: str) -> tuple[list[float], float]:
        screen, job, (start, line) = user.screen, Job(), GROWING[kind]
        turn = Turn(screen.chat.add("assistant", ""), unfolded=True)
        stream = Stream(job, turn, user.app.history)
        screen.transcript.colour_by_source(kind == "by source")
        screen.transcript.add(turn)
        piece = localspec.Reasoning if kind == "open reasoning" else localspec.Text
        counts = {"tokens": (), "drafted": 0, "accepted": 0, "rejected": (), "seconds": 0}
        step = localspec.Step(**counts, asleep=None, stats=localspec.Stats())

        def frame(*events) -> float:
            began = time.thread_time()
            job.events.extend(events)
            stream.drain()
            screen.transcript.redraw(turn)
            screen.transcript.render_lines(screen.transcript.size.region)
            return time.thread_time() - began

        frame(piece(start), step)
        means, written = [], 0
        for length in LENGTHS:
            for first in range(written, length, 20):
                frame(piece("".join(map(line.format, range(first, min(first + 20, length))))), step)
            times, written = [], length + FRAMES
            for number in range(length, written):
                # As if frames were 0.15 s apart, every third saves.
                stream._saved_at = time.monotonic() * bool(number % 3)
                times.append(frame(piece(line.format(number)), step))
            means.append(statistics.mean(times))
        return means, frame(localspec.Finish("stop", localspec.Stats()))

    async def measure() -> None:
        async with chatting(pair[1], defaults=Defaults(read_ahead=False)) as user:
            await user.until(lambda: user.app.loaded)
            print(f"Milliseconds a frame at {LENGTHS} lines, and at its end:")
            for kind, messages in [*((kind, 2) for kind in GROWING), ("paragraphs", 5000)]:
                chat = Chat(user.app.history, ChatSettings())
                for number in range(messages):
                    chat.add(("assistant", "user")[number % 2], PROMPTS[number % len(PROMPTS)])
                user.screen.open(chat)
                each, last = await costs(user, kind)
                figures = "".join(f"{seconds * 1e3:8.1f}" for seconds in (*each, last))
                print(f"{f'{kind}, after {messages} messages':<36}{figures}", flush=True)

    asyncio.run(measure())


PARTS = [chat_speed, code_block_speed, server_speed, reading_ahead, responsiveness, frame_cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS])
    arguments = parser.parse_args()
    pair = library.resolve(arguments.model).path, library.resolve(arguments.draft).path
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(folders.cache(), Path(home, "cache"))
        os.environ["LOCALSPEC_HOME"] = home
        for part in PARTS:
            if arguments.only in (None, part.__name__):
                part(pair)


if __name__ == "__main__":
    main()
