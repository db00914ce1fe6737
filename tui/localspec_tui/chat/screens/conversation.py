"""The main screen: sending messages, and showing replies as they stream."""

from dataclasses import dataclass
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message as TextualMessage
from textual.screen import Screen
from textual.timer import Timer
from textual.widgets import Footer, Input, Static, TextArea

import localspec
from localspec.text.files import fenced
from localspec_tui.chat import commands, completion
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.entries import Note, Turn
from localspec_tui.chat.history import Message
from localspec_tui.chat.owner import Owner
from localspec_tui.chat.pace import FRAME_SECONDS, Pace
from localspec_tui.chat.stream import Stream
from localspec_tui.chat.widgets import status
from localspec_tui.chat.widgets.composer import Composer
from localspec_tui.chat.widgets.panel import Panel
from localspec_tui.chat.widgets.sidebar import Sidebar
from localspec_tui.chat.widgets.status import Line
from localspec_tui.chat.widgets.transcript import Transcript
from localspec_tui.safe import safe

_PAUSE_SECONDS = 0.5


@dataclass
class Counted(TextualMessage):
    """The length of the prompt that is being read ahead."""

    tokens: int


class Conversation(Screen[None]):
    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [
        *commands.bindings(),
        Binding("escape", "escape", "Stop", id="stop", show=False),
        Binding("pageup", "page(-1)", id="page-up", show=False, priority=True),
        Binding("pagedown", "page(1)", id="page-down", show=False, priority=True),
    ]

    def __init__(self, owner: Owner, chat: Chat) -> None:
        super().__init__()
        self.owner, self.chat = owner, chat
        self.stream: Stream | None = None
        self.editing: int | None = None
        self.attachments: list[tuple[str, str]] = []
        self.transcript, self.composer = Transcript("transcript"), Composer()
        self.sidebar, self.panel = Sidebar(), Panel()
        self._lines = {name: Line(name) for name in ("heading", "activity", "status")}
        self._turns: dict[int, Turn] = {}
        self._used = 0
        self._pace = Pace()
        self._pause: Timer | None = None

    def compose(self) -> ComposeResult:
        yield self._lines["heading"]
        with Horizontal():
            yield self.sidebar
            with Vertical():
                yield self.transcript
                yield Static(id="completions", markup=False)
            yield self.panel
        yield self._lines["activity"]
        yield self.composer
        yield self._lines["status"]
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self._frames = self.set_interval(FRAME_SECONDS, self._frame, pause=True)
        self.open(self.chat)
        self.owner.begin()

    def on_unmount(self) -> None:
        if self.stream:
            self.stream.abandon()

    @property
    def busy(self) -> bool:
        return self.stream is not None and self.stream.turn.streaming

    def open(self, chat: Chat) -> None:
        self.stop()
        self.chat, self.stream, self.editing, self._turns = chat, None, None, {}
        self._used = 0
        self.show_thread()
        if not chat.thread:
            self.note("Ask anything. F1 shows the keys, and F2 shows speculation at work.")
        self.read_ahead()

    def show_thread(self) -> None:
        self.transcript.show([self._turn(message) for message in self.chat.thread])
        self.show_status()

    def note(self, text: object, error: bool = False) -> None:
        self.transcript.add(Note(str(text), error))
        if error:
            self.transcript.anchor()

    def answer(self, position: int | None = None) -> None:
        """Starts a reply to the thread before `position`. Both sides are saved before it runs."""
        prompt = self.chat.prompt(position)
        message = self.chat.add("assistant", "", position)
        job = self.owner.runner.reply(self.chat.id, prompt, self.chat.settings.options)
        self.stream = Stream(job, self._turn(message), self.owner.history)
        self.show_thread()
        self._frames.resume()

    def stop(self) -> None:
        if self.stream and self.busy:
            self._show_stream(self.stream, self.stream.abandon())

    def read_ahead(self) -> None:
        typed = self.composer.text
        if self.owner.reads_ahead and not self.busy and not commands.parse(typed):
            prompt = [
                *self.chat.prompt(self.editing),
                {"role": "user", "content": self._whole(typed)},
            ]
            self.owner.runner.read_ahead(
                self.chat.id,
                prompt,
                self.chat.settings.options.get("max_tokens"),
                lambda tokens: self.post_message(Counted(tokens)),
            )

    def show_status(self) -> None:
        loaded, stream = self.owner.loaded, self.stream
        stats = stream.stats if stream else localspec.Stats()
        names = " + ".join([loaded.name, *loaded.drafts]) if loaded else "no model"
        self._lines["heading"].set(self.chat.title, self.owner.loading or names)
        self._lines["activity"].set(self._activity())
        gauge = (
            f"{loaded.device} · {status.gauge_text(self._used, loaded.context)}" if loaded else ""
        )
        self._lines["status"].set(status.speed_text(stats), gauge)

    def list_chats(self) -> None:
        self.sidebar.list_chats(self.owner.history.search(self.sidebar.query_one(Input).value))

    def action_command(self, name: str, argument: str = "") -> None:
        with self.owner.reporting():
            self.owner.perform(commands.find(name).action, argument)

    def action_page(self, direction: int) -> None:
        self.transcript.scroll_relative(
            y=direction * (self.transcript.size.height - 2), animate=False
        )

    def action_escape(self) -> None:
        if self.sidebar.has_focus_within:
            self.action_command("chats")
        elif self.busy:
            self.stop()
        elif self.editing is not None:
            self.editing = None
            self.composer.clear()
        else:
            self.attachments = []
        self.show_status()

    @on(Composer.Submitted)
    def _submit(self, event: Composer.Submitted) -> None:
        if typed := commands.parse(event.text):
            self.composer.sent()
            self.action_command(*typed)
        elif self.busy:
            self.notify("Wait for the reply, or stop it with Esc.")
        elif event.text.strip() or self.attachments:
            with self.owner.reporting():
                self.chat.add("user", self._whole(event.text), self.editing)
                self.composer.sent()
                self.editing, self.attachments = None, []
                self.answer()

    @on(Composer.CompletionWanted)
    def _complete(self) -> None:
        self.composer.put(completion.complete(self.composer.text))

    @on(TextArea.Changed)
    def _typed(self) -> None:
        hints = completion.hints(self.composer.text)
        box = self.query_one("#completions", Static)
        if hints or box.display:
            box.update(safe("\n".join(hints)))
            box.display = bool(hints)
        self.owner.runner.stop_reading_ahead()
        if self._pause:
            self._pause.stop()
        self._pause = self.set_timer(_PAUSE_SECONDS, self.read_ahead)

    @on(Counted)
    def _counted(self, event: Counted) -> None:
        self._used = event.tokens
        self.show_status()

    @on(Input.Changed)
    def _search(self) -> None:
        with self.owner.reporting():
            self.list_chats()

    @on(Sidebar.Wanted)
    def _chat_wanted(self, event: Sidebar.Wanted) -> None:
        self.owner.perform(f"{event.action}_chat", event.chat)

    def _frame(self) -> None:
        if self.stream and (self.stream.ended or self._pace.due()):
            changed = bool(self.stream.job.events)
            notes = self.stream.drain()
            if changed or notes:
                self._show_stream(self.stream, notes)

    def _show_stream(self, stream: Stream, notes: list[Note]) -> None:
        for note in notes:
            self.transcript.add(note, before=None if note.error else stream.turn)
        self.transcript.redraw(stream.turn)
        self._used = stream.stats.prompt_tokens + stream.stats.tokens or self._used
        self.show_status()
        if self.panel.display:
            self.panel.show_speeds(stream.speeds)
        if not self.busy:
            self._frames.pause()
            if stream.job.curve:
                self.panel.show_curve(stream.job.curve)
            if self.composer.text:
                self.read_ahead()

    def _activity(self) -> str:
        stream = self.stream
        if stream and stream.prefill:
            return status.prefill_text(stream.prefill)
        if self.editing is not None:
            return "Editing: Enter sends a new version and keeps the old; Esc gives up"
        if self.attachments:
            return f"Attached: {', '.join(name for name, _ in self.attachments)} (Esc removes)"
        if stream and stream.asleep:
            return f"Draft asleep: {stream.asleep}"
        return "Esc stops the reply" if self.busy else ""

    def _whole(self, typed: str) -> str:
        typed = typed[1:] if typed.startswith("//") and commands.parse(typed[1:]) else typed
        parts = [*(fenced(name, text) for name, text in self.attachments), typed.rstrip()]
        return "\n\n".join(filter(None, parts))

    def _turn(self, message: Message) -> Turn:
        turn = self._turns.setdefault(message.id, Turn(message))
        versions = self.chat.versions(message)
        if len(versions) > 1:
            turn.version = f"version {versions.index(message) + 1} of {len(versions)} (/versions)"
        return turn
