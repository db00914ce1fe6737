"""The screen that times one prompt with speculation and then without."""

import secrets
from typing import Any, ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen

from localspec_tui.chat.entries import Turn
from localspec_tui.chat.message import Message
from localspec_tui.chat.model_host import ModelHost
from localspec_tui.chat.reply_stream import ReplyStream
from localspec_tui.chat.widgets.status import KeysLine, Line, keys_text, prefill_text
from localspec_tui.chat.widgets.transcript import Transcript

_LONGEST = 160
_COLUMNS = {"fast": "With speculation", "plain": "Plain decoding"}


class RaceScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+c", "dismiss(None)", "Back")]

    def __init__(
        self,
        model_host: ModelHost,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        shared = {"seed": secrets.randbits(32), "max_tokens": _LONGEST} | options
        chosen = options.get("speculation", "auto")
        modes = {"fast": "auto" if chosen in ("off", 0) else chosen, "plain": "off"}
        self._host, self._chat, self._messages = model_host, chat, messages
        self._options = {column: shared | {"speculation": mode} for column, mode in modes.items()}
        self._streams = {
            column: ReplyStream(Turn(Message(0, None, "assistant", ""), latest=False), history=None)
            for column in _COLUMNS
        }

    def compose(self) -> ComposeResult:
        yield Line("heading")
        with Horizontal():
            for column in _COLUMNS:
                with Vertical(classes="column"):
                    yield Line(f"{column}-time")
                    yield Transcript(column)
        yield Line("result")
        yield KeysLine("status")

    def on_mount(self) -> None:
        self.query_one("#status", Line).set(keys_text(("Esc", "back")))
        self.query_one("#heading", Line).set("Race", "same seed; times leave out the prompt")
        for column, stream in self._streams.items():
            self.query_one(f"#{column}-time", Line).set(_COLUMNS[column], "waiting")
            self.query_one(f"#{column}", Transcript).show([stream.turn])
        self.set_interval(0.2, self._tick)
        self._race()

    @work
    async def _race(self) -> None:
        for column, stream in self._streams.items():
            await stream.read(self._host, self._chat, self._messages, self._options[column])

    def _tick(self) -> None:
        for column, stream in self._streams.items():
            if not stream.changed:
                continue
            transcript = self.query_one(f"#{column}", Transcript)
            for note in stream.take_notes():
                transcript.add(note, before=stream.turn)
            transcript.redraw(stream.turn)
            figures = (
                f"{stream.stats.decode_seconds:.1f} s · {stream.stats.tokens_per_second:.1f} tok/s"
            )
            self.query_one(f"#{column}-time", Line).set(_COLUMNS[column], figures)
            prefill = prefill_text(stream.prefill) if stream.prefill else ""
            self.query_one("#result", Line).set(prefill or self._result())

    def _result(self) -> str:
        fast, plain = self._streams.values()
        if plain.turn.streaming or not (
            fast.stats.tokens_per_second and plain.stats.tokens_per_second
        ):
            return ""
        ratio = fast.stats.tokens_per_second / plain.stats.tokens_per_second
        same = fast.turn.message.content == plain.turn.message.content
        texts = "The texts are identical." if same else "Rounding changed some words."
        return f"Measured: {ratio:.2f}× the plain speed. {texts}"
