"""The app: which chat and which model it starts with, and what its screens share."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from textual import on, work
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

import localspec
from localspec_registry import catalog, library
from localspec_tui import hints
from localspec_tui.chat import actions, commands, themes
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History, Summary, history_path
from localspec_tui.chat.runner import Loaded, Runner
from localspec_tui.chat.screens.conversation import Conversation
from localspec_tui.chat.screens.download import Download
from localspec_tui.chat.settings import Defaults


@dataclass
class LoadEnded(Message):
    outcome: Loaded | Exception


class ChatApp(App[None]):
    CSS_PATH = "chat.tcss"
    TITLE = "localspec"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "quit", "Quit", priority=True)]

    def __init__(
        self,
        defaults: Defaults,
        model: str | None = None,
        resume: bool = False,
        load_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.defaults = defaults
        self.reads_ahead = defaults.read_ahead
        self.runner = Runner()
        self.loaded: Loaded | None = None
        self.loading = ""
        self._asked_for = model
        self._load_options = defaults.load | (load_options or {})
        self._problem = ""
        try:
            self.history = History(history_path())
            chat = self._first_chat(resume)
        except localspec.LocalspecError as error:
            self._problem = f"{error} The file is untouched, and this window's chats are not saved."
            self.history, self.runner.saves = History(None), False
            chat = self._first_chat(resume=False)
        self.conversation = Conversation(self, chat)
        for theme in (themes.DARK, themes.LIGHT):
            self.register_theme(theme)
        wanted = defaults.theme or self._theme_before
        self.theme = wanted if wanted and wanted in self.available_themes else themes.DARK.name

    def get_default_screen(self) -> Screen[None]:
        return self.conversation

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if screen is self.conversation:
            for command in commands.COMMANDS.values():
                run = functools.partial(self.conversation.action_command, command.name)
                yield SystemCommand(command.description, f"/{command.name}", run)
        yield SystemCommand("Choose a theme", "All of Textual's themes", self.action_change_theme)

    def copy_to_clipboard(self, text: str) -> None:
        """Through the terminal, which works over SSH, and the system, as some terminals refuse."""
        import pyperclip

        def copy() -> None:
            with contextlib.suppress(pyperclip.PyperclipException, OSError):
                pyperclip.copy(text)

        super().copy_to_clipboard(text)
        if not self.is_headless:
            threading.Thread(target=copy, daemon=True).start()

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Shows an error in the transcript, and lets the app go on."""
        try:
            yield
        except localspec.LocalspecError as error:
            self.conversation.note(error, error=True)

    def perform(self, action: str, argument: str | Summary) -> None:
        """Starts the function of this name in `actions.py`."""

        async def reported() -> None:
            with self.reporting():
                await getattr(actions, action)(self.conversation, argument)
            self.conversation.show_status()

        self.conversation.run_worker(reported())

    def begin(self) -> None:
        """Called once the conversation screen is there."""
        self.conversation.composer.earlier = self._earlier_prompts
        if self._problem:
            self.conversation.note(self._problem, error=True)
        if self.defaults.theme and self.defaults.theme != self.theme:
            known = ", ".join(sorted(self.available_themes))
            self.conversation.note(f"There is no theme {self.defaults.theme}. Choose from {known}.")
        self.theme_changed_signal.subscribe(
            self.conversation, lambda theme: self._prefer("theme", theme.name)
        )
        self._start_model()

    async def use(self, name: str, draft: object = "auto", title: str = "Download") -> None:
        """Loads a model, after offering to download it if it is the catalog's."""
        try:
            await asyncio.to_thread(library.resolve, name)
        except localspec.ModelNotFoundError:
            if not (listed := catalog.find(name)):
                raise
            if not await self.push_screen_wait(Download(listed[0], title)):
                await self.choose_model()
                return
        self.conversation.stop()
        self._load(name, draft)

    def on_unmount(self) -> None:
        with contextlib.suppress(localspec.LocalspecError):
            for chat in list(self.runner.chats):
                if not self.history.exists(chat):  # Another window has deleted it.
                    self.runner.discard(chat)

    async def choose_model(self) -> None:
        from localspec_tui.chat.screens.models import Models

        if choice := await self.push_screen_wait(Models(self.loaded)):
            await self.use(choice.model, choice.draft)

    def _first_chat(self, resume: bool) -> Chat:
        self._theme_before = self.history.preference("theme")
        self._model_before = self.history.preference("model")
        self._earlier_prompts = self.history.recent_prompts()
        latest = self.history.search() if resume else []
        return (
            Chat.reopen(self.history, latest[0].id)
            if latest
            else Chat(self.history, self.defaults.chat)
        )

    @work
    async def _start_model(self) -> None:
        with self.reporting():
            # Done before any key is read, so that a message sent at once queues behind the load.
            installed = library.scan()
            recent = (self.conversation.chat.model, self.defaults.model, self._model_before)
            name = self._asked_for or _starting_model(installed, recent, self.defaults.model)
            draft = self._load_options.get("draft", "auto")
            try:
                library.resolve(name, installed)
            except localspec.ModelNotFoundError:
                await self.use(name, draft, "Welcome to localspec. Start with this pair?")
            else:
                self._load(name, draft)

    def _load(self, name: str, draft: object) -> None:
        self.loaded, self.loading = None, f"loading {name}…"
        self.conversation.show_status()
        options = self._load_options | {"draft": draft}
        self.runner.load(name, options, lambda outcome: self.post_message(LoadEnded(outcome)))

    @on(LoadEnded)
    def _load_ended(self, event: LoadEnded) -> None:
        screen, self.loading = self.conversation, ""
        if isinstance(event.outcome, Exception):
            screen.note(f"{event.outcome} F4 lists the models.", error=True)
        else:
            self.loaded = event.outcome
            self._prefer("model", self.loaded.reference)
            with self.reporting():
                screen.chat.configure(model=self.loaded.reference)
            screen.panel.show_curve(self.loaded.curve)
            screen.read_ahead()
            if self.loaded.device == "CPU":
                self._hint_at_gpu()
        screen.show_status()

    @work
    async def _hint_at_gpu(self) -> None:
        from localspec.loading import diagnosis

        hint = "This machine has a GPU that localspec is not using. Run `localspec doctor`."
        findings = await asyncio.to_thread(diagnosis.examine)
        if any(finding.about_gpu for finding in findings) and hints.is_new(hint):
            self.conversation.note(hint)

    def _prefer(self, name: str, value: str) -> None:
        with self.reporting():
            self.history.prefer(name, value)


def _starting_model(
    installed: library.Library, wishes: Iterable[str | None], fixed: str | None
) -> str:
    """The first wish that is still there; else the largest model of modest size, or the starter."""
    for wish in filter(None, wishes):
        with contextlib.suppress(localspec.LocalspecError):
            if wish == fixed or library.resolve(wish, installed):
                return wish
    by_size = sorted(installed.models, key=lambda m: (m.facts.parameters, -m.facts.size))
    modest = [model for model in by_size if model.facts.size < 6e9]
    return (modest or by_size[:1])[-1].name if by_size else catalog.STARTER
