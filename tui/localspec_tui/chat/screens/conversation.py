"""The main screen: sending messages, and showing replies as they stream."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.message import Message as TextualMessage
from textual.screen import Screen
from textual.timer import Timer
from textual.widgets import OptionList, Static, TextArea
from textual.worker import Worker

import localspec
from localspec_tui.chat import attachments, commands
from localspec_tui.chat.app_protocol import AppProtocol
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.entries import ASKING, Entry, Note, Turn, Welcome
from localspec_tui.chat.frame_limiter import FRAME_SECONDS, FrameLimiter
from localspec_tui.chat.memory import MemoryMarker
from localspec_tui.chat.message import Attachment, Message
from localspec_tui.chat.model_host import FittedPrompt, Job
from localspec_tui.chat.reply_stream import ReplyStream
from localspec_tui.chat.widgets import status
from localspec_tui.chat.widgets.composer import Composer
from localspec_tui.chat.widgets.status import Line
from localspec_tui.chat.widgets.transcript import Transcript
from localspec_tui.settings.values import ChatSettings

if TYPE_CHECKING:
    from localspec_tui.chat.widgets.panel import Panel
    from localspec_tui.chat.widgets.sidebar import Sidebar

MAX_ROUNDS = 12
_PAUSE_SECONDS = 0.5
_KEYS = [(c.key.title(), c.footer) for c in commands.COMMANDS.values() if c.footer]


@dataclass
class Counted(TextualMessage):
    """The length of the prompt that is being read ahead."""

    tokens: int


@dataclass
class MemoryMoved(TextualMessage):
    """How the prompt of the thread that ends with `last` fits the context."""

    last: Message
    fitted: FittedPrompt


class ConversationScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        *commands.bindings(),
        Binding("escape", "escape", "Stop", id="stop"),
        Binding("ctrl+c", "interrupt", "Stop or copy", id="interrupt", priority=True),
        Binding("pageup", "page(-1)", id="page-up", priority=True),
        Binding("pagedown", "page(1)", id="page-down", priority=True),
    ]

    def __init__(self, chat_app: AppProtocol, chat: Chat) -> None:
        super().__init__()
        self.chat_app, self.chat = chat_app, chat
        self.stream: ReplyStream | None = None
        self.editing: int | None = None
        self.attachments: list[Attachment] = []
        self.transcript = Transcript("transcript")
        self.memory = MemoryMarker(self.transcript)
        self.composer = Composer(self._submit, chat_app.arguments)
        self.takes_keys = asyncio.Event()
        self.sidebar: Sidebar | None = None
        self.panel: Panel | None = None
        self._lines = {name: Line(name) for name in ("heading", "activity", "status")}
        self._turns: dict[Message, Turn] = {}
        # Errors stay after the message that they followed. Other notes go with the next reply.
        self._errors = defaultdict[Message | None, list[Entry]](list)
        self._used = 0
        self._frame_limiter = FrameLimiter()
        self._pause: Timer | None = None
        self._calling: Worker[None] | None = None
        self._unsaved_told = False

    def compose(self) -> ComposeResult:
        with Vertical(id="main"):
            yield self._lines["heading"]
            yield self.transcript
            with Vertical(id="below"), Vertical(id="desk"):
                yield self._lines["activity"]
                yield self.composer.menu
                with Horizontal(id="box"):
                    yield Static(ASKING, id="mark")
                    yield self.composer
                yield self._lines["status"]

    def on_mount(self) -> None:
        self._frames = self.set_interval(FRAME_SECONDS, self._frame, pause=True)
        self.set_focus(self.composer)
        self.takes_keys.set()
        self.open(self.chat)
        self.call_after_refresh(self.chat_app.begin)

    def on_unmount(self) -> None:
        if self.stream:
            self.stream.abandon()

    def on_resize(self) -> None:
        self.show_status()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self.transcript:
            self.composer.focus()

    @property
    def busy(self) -> bool:
        return bool(self._calling or (self.stream and self.stream.turn.streaming))

    @property
    def _options(self) -> dict[str, Any]:
        return self.chat.settings.options | {"tools": self.chat_app.toolbox.listed() or None}

    def open(self, chat: Chat) -> None:
        self.stop()
        if self.editing is not None:
            self.composer.sent()
        self.chat, self.stream, self.editing, self._turns = chat, None, None, {}
        self.attachments, self._used = [], 0
        self._errors.clear()
        self.show_thread()
        self.model_changed()

    def model_changed(self) -> None:
        """No chat changes its model unannounced."""
        loaded, earlier = self.chat_app.loaded, self.chat.model
        if loaded and self.chat.thread and earlier not in ("", loaded.reference):
            was = f"This chat was with {PurePath(earlier).name}"
            self.note(f"{was}, and {loaded.name} answers now. /model {earlier} goes back.")
        self.show_status()
        self.prompt_changed()

    def configure(self, settings: ChatSettings) -> None:
        """A system prompt that is replaced leaves the cached prompts too."""
        chat, replaced = self.chat, self.chat.settings.system not in ("", settings.system)
        try:
            chat.configure(settings)
        finally:
            if replaced and chat.id:
                self.chat_app.model_host.discard(chat.id)
        self.prompt_changed()

    def prompt_changed(self) -> None:
        """Finds where the model's memory starts, unless a reply is about to, and reads ahead."""
        if self.chat_app.loaded and not self.busy and (prompt := self.chat.last_prompt()):
            last = self.chat.thread[-1]
            self.chat_app.model_host.fit(
                prompt, self._options, lambda fitted: self.post_message(MemoryMoved(last, fitted))
            )
        self.read_ahead()

    def show_thread(self) -> None:
        turns = list(self._errors[None])
        model = ""
        for message in self.chat.thread:
            turn = self._turns.get(message) or self._turns.setdefault(message, Turn(message))
            turn.after, turn.latest = model, message is self.chat.thread[-1]
            if len(versions := self.chat.versions(message)) > 1:
                turn.version = f"version {versions.index(message) + 1} of {len(versions)}"
            model = message.model or model
            turns += [turn, *self._errors.get(message, ())]
        self.transcript.show(turns if self.chat.thread else [Welcome(), *turns])
        self.memory.show()
        self.show_status()

    def note(self, text: object, error: bool = False) -> None:
        self.transcript.add(note := Note(str(text), error))
        if error:
            self._errors[self.chat.thread[-1] if self.chat.thread else None].append(note)
            self.transcript.anchor()

    def answer(self, position: int | None = None) -> None:
        """Starts a reply to the thread before `position`. Both sides are saved before it runs."""
        chat, job = self.chat, Job()
        message = chat.add("assistant", "", position)
        prompt, options = chat.prompt(len(chat.thread) - 1), chat.settings.options
        self._turns[message] = Turn(message)
        self.stream = ReplyStream(job, self._turns[message], self.chat_app.history)
        self.show_thread()
        self._frames.resume()

        async def ask() -> None:
            await self.chat_app.begun()
            tools = await self.chat_app.toolbox.schemas()
            self.chat_app.model_host.reply(
                chat.id,
                prompt,
                options | {"tools": tools or None},
                job,
                lambda fitted: self.post_message(MemoryMoved(message, fitted)),
            )

        self.run_worker(ask())

    def stop(self) -> None:
        if self._calling:
            self._calling.cancel()
            self._calling = None
        if self.stream and self.stream.turn.streaming:
            self._show_stream(self.stream, self.stream.abandon(), goes_on=False)

    def read_ahead(self) -> None:
        typed, chat_app = self.composer.text, self.chat_app
        if not (chat_app.reads_ahead and chat_app.loaded) or self.busy or commands.parse(typed):
            return
        with contextlib.suppress(localspec.LocalspecError):
            text, attached = self._message("" if self.composer.menu.completions else typed)
            unsent = Message(0, None, "user", text, attachments=attached)
            chat_app.model_host.read_ahead(
                self.chat.id,
                [*self.chat.prompt(self.editing), unsent],
                self._options,
                lambda fitted: self.post_message(Counted(fitted.tokens)),
            )

    def require_sight(self, attached: list[Attachment]) -> None:
        """Refuses an image for a model that cannot see."""
        if image := self._unseen(attached):
            raise localspec.OptionError(
                f"This model cannot see images such as {image.name}. F4 lists the models."
            )

    def show_status(self) -> None:
        loaded, load = self.chat_app.loaded, self.chat_app.model_host.loading
        names = " + ".join([loaded.name, *loaded.drafts]) if loaded else ""
        self._lines["heading"].set(self.chat.title, load.name if load else names or "no model")
        self._lines["activity"].set(self._activity())
        gauge = f"{loaded.device} · context {self._used / loaded.context:.0%}" if loaded else ""
        left_out = self.memory.left_out if loaded else 0
        gauge += f" · {left_out} message{'s' * (left_out > 1)} left out" if left_out else ""
        keys = [("Esc", "stops"), *_KEYS[1:2]] if self.busy else _KEYS
        crowding = bool(self.panel) + bool(self.sidebar) + bool(left_out)
        narrow = self.app.size.width < 80 + 30 * crowding
        self._lines["status"].set(status.keys_text(*keys[: 2 if narrow else None]), gauge)
        if self.panel:
            self.panel.show(self.stream, self.chat_app.model_host.curve)
        if load:
            self._frames.resume()

    def action_command(self, name: str, argument: str = "") -> None:
        with self.chat_app.reporting():
            self.chat_app.perform(commands.find(name).action, argument)

    def action_page(self, direction: int) -> None:
        self.transcript.scroll_relative(
            y=direction * (self.transcript.size.height - 2), animate=False
        )

    def action_escape(self) -> None:
        if self.sidebar and self.sidebar.has_focus_within:
            self.action_command("chats")
        elif self.busy:
            self.stop()
        elif self.editing is not None:
            self.editing, self.attachments = None, []
            self.composer.clear()
        else:
            self.attachments = []
        self.show_status()

    def action_interrupt(self) -> None:
        if self.busy:
            self.stop()
        elif selected := self.composer.selected_text or self.get_selected_text():
            self.app.copy_to_clipboard(selected)
            self.clear_selection()
        elif self.composer.text:
            self.composer.sent()
        else:
            self.notify("Ctrl+Q quits.")
        self.show_status()

    def _submit(self, text: str) -> None:
        if typed := commands.parse(text):
            self.composer.sent()
            self.action_command(*typed)
        elif self.busy:
            self.notify("Wait for the reply, or stop it with Esc.")
        elif text.strip() or self.attachments:
            with self.chat_app.reporting():
                content, attached = self._message(text)
                self.require_sight(attached)
                self.chat.add("user", content, self.editing, attached)
                self.composer.sent()
                self.editing, self.attachments = None, []
                self.answer()

    @on(OptionList.OptionSelected, "Menu")
    def _offer_clicked(self, event: OptionList.OptionSelected) -> None:
        self.composer.take(self.composer.menu.completions[event.option_index], run=True)

    @on(TextArea.Changed)
    def _typed(self) -> None:
        self.chat_app.model_host.stop_reading_ahead()
        if self._pause:
            self._pause.stop()
        self._pause = self.set_timer(_PAUSE_SECONDS, self.read_ahead)

    @on(Counted)
    def _counted(self, event: Counted) -> None:
        self._used = event.tokens
        self.show_status()

    @on(MemoryMoved)
    def _memory_moved(self, event: MemoryMoved) -> None:
        if event.last in self.chat.thread[-1:]:
            self.memory.start_after(event.fitted.last_dropped)
            self._used = self._used or event.fitted.tokens
            self.show_status()

    def _frame(self) -> None:
        stream, history = self.stream, self.chat_app.history
        if stream and stream.turn.streaming:
            if stream.ended or self._frame_limiter.due():
                changed = bool(stream.job.events)
                notes = stream.drain()
                if changed:
                    self._show_stream(stream, notes)
        elif history.unsaved:
            history.flush()
        elif not self.chat_app.model_host.loading:
            self._frames.pause()
        if self.chat_app.model_host.loading or self._unsaved_told != bool(history.unsaved):
            self._unsaved_told = bool(history.unsaved)
            self.show_status()

    def _show_stream(self, stream: ReplyStream, notes: list[Note], goes_on: bool = True) -> None:
        turn = stream.turn
        for note in notes:
            if note.error:
                self.note(note.text, error=True)
            else:
                self.transcript.add(note, before=turn)
        self.transcript.redraw(turn)
        self._used = stream.stats.prompt_tokens + stream.stats.tokens or self._used
        self.chat.model = turn.message.model or self.chat.model
        if not turn.streaming:
            # A reply whose calls are all invalid may end as an answer does.
            if goes_on and turn.message.calls and turn.message.finish in ("tool_calls", "stop"):
                self._calling = self.run_worker(self._run_calls(turn))
            elif turn.message.refused:
                self.prompt_changed()
            elif self.composer.text:
                self.read_ahead()
        self.show_status()

    async def _run_calls(self, turn: Turn) -> None:
        from localspec_tui.chat.screens.tool_calls import run_call

        def changed() -> None:
            self.chat_app.history.update(turn.message)
            if self.is_attached:
                self.transcript.redraw(turn)
                self.show_status()
                self._frames.resume()

        goes_on = True
        for call in turn.message.calls:
            try:
                goes_on = goes_on and await run_call(call, self.chat_app, self.app, changed)
            finally:
                changed()
        self._calling = None
        if len(self.chat.thread) - 1 - (self.chat.last_position("user") or 0) >= MAX_ROUNDS:
            self.note(f"Paused after {MAX_ROUNDS} rounds of tool calls. Send a message to go on.")
        elif goes_on:
            with self.chat_app.reporting():
                self.answer()
        self.show_status()

    def _activity(self) -> str | Content:
        stream, load = self.stream, self.chat_app.model_host.loading
        if load:
            return status.progress_text(load.stage, load.done, load.total)
        if stream and stream.prefill:
            return status.prefill_text(stream.prefill)
        if problem := self.chat_app.history.unsaved:
            return f"Not saved yet, still trying: {problem}"
        if image := self._unseen(self.attachments):
            return f"This model cannot see {image.name} · F4 lists the models · Esc removes"
        names = ", ".join(f"{each.name} ({each.summary})" for each in self.attachments)
        if self.editing is not None:
            return f"Editing: Enter sends a new version, Esc gives up. {names}"
        return f"Attached: {names} · Esc removes" if names else ""

    def _unseen(self, attached: list[Attachment]) -> Attachment | None:
        blind = self.chat_app.loaded and not self.chat_app.loaded.sees
        return next((each for each in attached if each.image and blind), None)

    def _message(self, typed: str) -> tuple[str, list[Attachment]]:
        typed = typed[1:] if typed.startswith("//") and commands.parse(typed[1:]) else typed
        named = [attachments.attach(path) for path in attachments.mentioned(typed)]
        return typed.rstrip(), [each for each in self.attachments if each not in named] + named
