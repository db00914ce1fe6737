"""The main screen: sending messages, and showing replies as they stream."""

import asyncio
import contextlib
from collections import defaultdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen
from textual.timer import Timer
from textual.widgets import OptionList, Static, TextArea
from textual.worker import Worker

import localspec
from localspec.settings.values import ChatSettings
from localspec_tui.chat import attachments, commands, ollama_commands
from localspec_tui.chat.app_protocol import AppProtocol
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.entries import ASKING, Entry, Note, Turn, Welcome
from localspec_tui.chat.frame_limiter import FRAME_SECONDS, FrameLimiter
from localspec_tui.chat.memory import MemoryMarker
from localspec_tui.chat.message import Message
from localspec_tui.chat.model_host import FittedPrompt
from localspec_tui.chat.reply_stream import ReplyStream
from localspec_tui.chat.unsent import UnsentMessage, refuse_unseen_images
from localspec_tui.chat.widgets import status
from localspec_tui.chat.widgets.composer import Composer
from localspec_tui.chat.widgets.status import KeysLine, Line
from localspec_tui.chat.widgets.transcript import Transcript

if TYPE_CHECKING:
    from localspec_tui.chat.widgets.panel import Panel
    from localspec_tui.chat.widgets.sidebar import Sidebar

MAX_ROUNDS = 12
_PAUSE_SECONDS = 0.5
_KEYS = [(c.key.title(), c.footer) for c in commands.COMMANDS.values() if c.footer]


class ConversationScreen(Screen[None]):
    """The screen of the open chat. It is `busy` while a reply or its tool calls are under way."""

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
        self.unsent = UnsentMessage()
        self.transcript = Transcript("transcript")
        self.memory = MemoryMarker(self.transcript)
        self.composer = Composer(self._submit, chat_app.arguments)
        self.takes_keys = asyncio.Event()
        self.sidebar: Sidebar | None = None
        self.panel: Panel | None = None
        self._lines = {name: Line(name) for name in ("heading", "activity")}
        self._lines["status"] = KeysLine("status")
        self._turns: dict[Message, Turn] = {}
        # Errors stay after the message that they followed. Other notes go with the next reply.
        self._errors = defaultdict[Message | None, list[Entry]](list)
        self._tokens_used = 0
        self._frame_limiter = FrameLimiter()
        self._typing_pause: Timer | None = None
        # Reads the reply, runs its tool calls, or is `_sending`, which reads a message's files.
        self._work: Worker[None] | None = None
        self._sending: Worker[None] | None = None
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
            self.stream.save()

    def on_resize(self) -> None:
        self.show_status()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self.transcript:
            self.composer.focus()

    @property
    def busy(self) -> bool:
        return self._work is not None

    @property
    def _options(self) -> dict[str, Any]:
        return self.chat.settings.options | {"tools": self.chat_app.toolbox.listed() or None}

    def open(self, chat: Chat) -> None:
        self.stop()
        if self.unsent.editing is not None:
            self.composer.sent()
        self.chat, self.stream, self._turns = chat, None, {}
        self.unsent, self._tokens_used = UnsentMessage(), 0
        self._errors.clear()
        self.show_thread()
        self.model_changed()

    def model_changed(self) -> None:
        """Says so if the chat was with another model."""
        loaded, earlier = self.chat_app.loaded, self.chat.model
        if loaded and self.chat.thread and earlier not in ("", loaded.reference):
            was = f"This chat was with {PurePath(earlier).name}"
            self.note(f"{was}, and {loaded.name} answers now. /model {earlier} goes back.")
        self.show_status()
        self.prompt_changed()

    def configure(self, settings: ChatSettings, *named: str) -> None:
        """Changes the chat's settings. A replaced system prompt is deleted from the cache too."""
        chat, replaced = self.chat, self.chat.settings.system not in ("", settings.system)
        try:
            chat.configure(settings, named)
        finally:
            if replaced and chat.id:
                self.chat_app.model_host.discard(chat.id)
        self.prompt_changed()

    def prompt_changed(self) -> None:
        """Finds where the model's memory starts, unless a reply is about to, and reads ahead."""
        if self.chat_app.loaded and not self.busy and (prompt := self.chat.last_prompt()):
            self._fit(prompt, self.chat.thread[-1])
        self.read_ahead()

    def thread_changed(self) -> None:
        """Shows another thread of the same chat."""
        self.unsent.editing, self._tokens_used = None, 0
        self.memory.start_after(None)
        self.show_thread()
        self.prompt_changed()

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
        message = self.chat.add("assistant", "", position)
        self._start_reply(Turn(message), self.chat.prompt(len(self.chat.thread) - 1))

    def resume(self) -> None:
        """Goes on from the end of the thread: with a cut reply, or with its tool calls."""
        last = self.chat.thread[-1]
        if last.role == "user":
            self.answer()
        elif last.calls and not last.cut:
            self.show_thread()
            self._work = self._run_calls(self._turns[last], pauses=False)
        elif not last.cut:
            raise localspec.OptionError(
                "The model ended this reply itself. Ask for more in a message, or press Ctrl+R."
            )
        elif not (last.content or last.reasoning).strip("\ufffd"):
            self.answer(len(self.chat.thread) - 1)
        else:
            self._errors.pop(last, None)
            shown, reply = self._turns[last], self.chat.resume()
            known = shown.pieces or [(reply.content, "target")]
            turn = Turn(reply, unfolded=shown.unfolded, pieces=known if reply.content else [])
            self._start_reply(turn, self.chat.prompt())

    def reveal(self, message: int) -> None:
        """Scrolls to the message with this id."""
        for turn in self._turns.values():
            if turn.message.id == message and turn in self.transcript.entries:
                self.transcript.scroll_to_entry(turn)

    def _start_reply(self, turn: Turn, prompt: list[Message]) -> None:
        self._turns[turn.message] = turn
        self.stream = ReplyStream(turn, self.chat_app.history)
        self.show_thread()
        self._frames.resume()
        self._work = self._read_reply(self.stream, prompt, self.chat.settings.options)

    def stop(self) -> None:
        if self._work:
            self._work.cancel()
            self._work = None
        if self.stream and self.stream.turn.streaming:
            self.stream.abandon()
            self._show_ended(self.stream)

    def stop_reply(self) -> None:
        """A message whose files are still being read is sent all the same."""
        if not (self._work and self._work is self._sending):
            self.stop()

    def read_ahead(self) -> None:
        typed, app = self.composer.text, self.chat_app
        if not (app.reads_ahead and app.loaded) or self.busy or commands.parse(typed):
            return
        self._prefill("" if self.composer.menu.completions else typed)

    def show_status(self) -> None:
        loaded, load = self.chat_app.loaded, self.chat_app.model_host.loading
        names = status.names_text(loaded) if loaded else ""
        self._lines["heading"].set(self.chat.title, load.name if load else names or "no model")
        self._lines["activity"].set(self._activity())
        self._unsaved_told = bool(self.chat_app.history.unsaved)
        left_out = self.memory.left_out if loaded else 0
        gauge = status.gauge_text(loaded, self._tokens_used, left_out) if loaded else ""
        keys = [("Esc", "stops"), *_KEYS[1:2]] if self.busy else _KEYS
        self._lines["status"].set(status.keys_text(*keys), gauge)
        if self.panel:
            self.panel.show(self.stream, loaded.cost_curve if loaded else ())
        if load:
            self._frames.resume()

    def action_command(self, name: str, argument: str = "") -> None:
        with self.chat_app.reporting():
            name, argument = ollama_commands.translate(name, argument)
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
        else:
            if self.unsent.editing is not None:
                self.composer.clear()
            self.unsent = UnsentMessage()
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
        elif self.unsent.reading or attachments.mentioned(text):
            self._work = self._sending = self._send_once_read(text)
            self.show_status()
        elif text.strip() or self.unsent.attachments:
            with self.chat_app.reporting():
                self._send(text, self.unsent.with_text(text))

    def _send(self, typed: str, message: Message) -> None:
        refuse_unseen_images(message.attachments, self.chat_app.loaded)
        self.chat.add("user", message.content, self.unsent.editing, message.attachments)
        self.composer.sent(typed)
        self.unsent = UnsentMessage()
        self.answer()

    @work
    async def _send_once_read(self, typed: str) -> None:
        """The text stays in the box meanwhile, so Esc or an error loses nothing."""
        with self.chat_app.reporting():
            if message := await self.unsent.read(typed):
                self._send(typed, message)
        if self._work is self._sending:
            self._work = None
        self.show_status()

    @on(OptionList.OptionSelected, "Menu")
    def _completion_clicked(self, event: OptionList.OptionSelected) -> None:
        self.composer.take(self.composer.menu.completions[event.option_index], run=True)

    @on(TextArea.Changed)
    def _typed(self) -> None:
        self.chat_app.model_host.stop_reading_ahead()
        if self._typing_pause:
            self._typing_pause.stop()
        self._typing_pause = self.set_timer(_PAUSE_SECONDS, self.read_ahead)
        self._lines["activity"].set(self._activity())

    @work
    async def _read_reply(
        self, stream: ReplyStream, prompt: list[Message], options: dict[str, object]
    ) -> None:
        app, message = self.chat_app, stream.turn.message
        await app.begun()
        tools = await app.toolbox.schemas()
        await stream.read(app.model_host, self.chat.id, prompt, options | {"tools": tools or None})
        # A reply whose calls are all invalid may end as an answer does.
        has_calls = message.calls and message.finish in ("tool_calls", "stop")
        self._work = self._run_calls(stream.turn) if has_calls else None
        self._show_ended(stream)
        if options.get("speculation", "auto") == "auto":
            app.hint_at_distilling(stream.stats)

    @work
    async def _prefill(self, typed: str) -> None:
        def show_length(fitted: FittedPrompt) -> None:
            self._tokens_used = fitted.tokens
            self.show_status()

        unsent, text, host = self.unsent, self.composer.text, self.chat_app.model_host
        with contextlib.suppress(localspec.LocalspecError):
            last = await unsent.read(typed)
            if last and unsent is self.unsent and text == self.composer.text and not self.busy:
                prompt = [*self.chat.prompt(unsent.editing), last]
                await host.read_ahead(self.chat.id, prompt, self._options, show_length)

    @work
    async def _fit(self, prompt: list[Message], last: Message) -> None:
        with contextlib.suppress(localspec.LocalspecError):
            self._mark_memory(last, await self.chat_app.model_host.fit(prompt, self._options))
            self.show_status()

    def _mark_memory(self, last: Message, fitted: FittedPrompt) -> None:
        """Shows how the prompt fits, if the thread still ends with `last`."""
        if last in self.chat.thread[-1:]:
            self.memory.start_after(fitted.last_dropped)
            self._tokens_used = self._tokens_used or fitted.tokens

    def _frame(self) -> None:
        stream, history = self.stream, self.chat_app.history
        if stream and stream.turn.streaming:
            if self._frame_limiter.due():
                stream.save()
                if stream.changed:
                    self._show_stream(stream)
        elif history.unsaved:
            history.flush()
        elif not self.chat_app.model_host.loading:
            self._frames.pause()
        if self.chat_app.model_host.loading or self._unsaved_told != bool(history.unsaved):
            self.show_status()

    def _show_stream(self, stream: ReplyStream) -> None:
        turn = stream.turn
        if stream.fitted:
            self._mark_memory(turn.message, stream.fitted)
        for note in stream.take_notes():
            if note.error:
                self.note(note.text, error=True)
            else:
                self.transcript.add(note, before=turn)
        self.transcript.redraw(turn)
        self._tokens_used = stream.stats.prompt_tokens + stream.stats.tokens or self._tokens_used
        self.chat.model = turn.message.model or self.chat.model
        self.show_status()

    def _show_ended(self, stream: ReplyStream) -> None:
        stream.save()
        self._show_stream(stream)
        if stream.turn.message.refused:
            self.prompt_changed()
        elif self.composer.text:
            self.read_ahead()

    @work
    async def _run_calls(self, turn: Turn, pauses: bool = True) -> None:
        from localspec_tui.chat.screens.tool_calls import run_calls

        def changed() -> None:
            self.chat_app.history.update(turn.message)
            if self.is_attached:
                self.transcript.redraw(turn)
                self.show_status()
                self._frames.resume()

        goes_on = await run_calls(turn.message.calls, self.chat_app, self.app, changed)
        self._work = None
        rounds = len(self.chat.thread) - 1 - (self.chat.last_position("user") or 0)
        if goes_on and pauses and rounds % MAX_ROUNDS == 0:
            self.note(f"Paused after {rounds} rounds of tool calls. /continue goes on.")
        elif goes_on:
            with self.chat_app.reporting():
                self.answer()
        self.show_status()

    def _activity(self) -> str | Content:
        stream, load = self.stream, self.chat_app.model_host.loading
        if load:
            return status.progress_text(load.stage, load.done, load.total)
        if stream and (search := stream.search):
            return status.progress_text("Searching the files", search.done, search.total)
        if stream and stream.prefill:
            return status.prefill_text(stream.prefill)
        if problem := self.chat_app.history.unsaved:
            return f"Not saved yet, still trying: {problem}"
        sending = self.busy and self._work is self._sending
        return self.unsent.summary(self.chat_app.loaded, self.composer.mentioned, sending)
