"""The Textual app, which chooses the first chat and model, and holds what the screens share."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from textual import on, work
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

import localspec
from localspec.settings.values import CHAT_OPTIONS, Defaults, Preset
from localspec_tui.chat import commands, prompt_cache, themes
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import ChatSummary, History, deleted_chats, history_path
from localspec_tui.chat.model_host import ModelHost, ModelLoad, ModelRequest, ModelState
from localspec_tui.chat.recall import Recall
from localspec_tui.chat.screens.conversation import ConversationScreen
from localspec_tui.chat.tool_servers.mcp_json import configured_servers
from localspec_tui.chat.tools import Toolbox
from localspec_tui.starting_model import starting_model


@dataclass
class ModelUpdated(Message):
    """The model's state after a request, which may have grown its context and moved its layers."""

    loaded: ModelState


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
        preset: Preset | None = None,
        notices: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.defaults, self._flags = defaults, load_options or {}
        self._preset = preset or Preset()
        self.reads_ahead = defaults.read_ahead
        self.loaded: ModelState | None = None
        self._last_loaded: tuple[str, dict[str, Any]] | None = None
        self._server_problems: list[str] = []
        self.toolbox = Toolbox(
            configured_servers(defaults, self._server_problems.append),
            on_error=lambda text: self.conversation.note(text, error=True),
            started=lambda: self.conversation.prompt_changed(),
        )
        self.load_options = defaults.load | self._preset.load | self._flags
        self._name = self._requested = model or self._preset.model
        self._begun, self._choosing = asyncio.Event(), asyncio.Lock()
        self._problem, self._notices = "", notices
        deleted: Callable[[], set[int]] | None = functools.partial(deleted_chats, history_path())
        try:
            self.history = History(history_path())
            chat = self._first_chat(resume)
        except localspec.LocalspecError as error:
            self._problem = f"{error} The file is untouched, and this window's chats are not saved."
            self.history, deleted = History(None), None
            chat = self._first_chat(resume=False)
        self.model_host = ModelHost(
            prompt_cache.ChatPromptCache(deleted),
            updated=lambda loaded: self.post_message(ModelUpdated(loaded)),
            lost=self._server_lost,
        )
        if preset:
            chat.configure(defaults.chat.with_preset(preset))
        self.conversation = ConversationScreen(self, chat)
        self.conversation.composer.recall = Recall(self._earlier_prompts)
        for theme in (themes.DARK, themes.LIGHT):
            self.register_theme(theme)
        wanted = defaults.theme or self._theme_before
        self.theme = wanted if wanted and wanted in self.available_themes else themes.DARK.name
        self.stylesheet.set_variables(self.get_css_variables())
        self._styled_for = self.theme

    def refresh_css(self, animate: bool = True) -> None:
        """Textual would parse every style sheet a second time for the first theme."""
        if self._styled_for != self.theme:
            self._styled_for = self.theme
            super().refresh_css(animate)

    def get_default_screen(self) -> Screen[None]:
        return self.conversation

    async def on_mount(self) -> None:
        """Holds back the keys that were typed before the screen appeared."""
        await self.conversation.takes_keys.wait()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """The palette searches only the titles."""
        if screen is self.conversation:
            for command in commands.COMMANDS.values():
                run = functools.partial(self.conversation.action_command, command.name)
                yield SystemCommand(f"/{command.name} · {command.description}", "", run)
        yield SystemCommand("Choose one of Textual's themes", "", self.action_change_theme)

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

    def perform(self, action: str, argument: str | ChatSummary) -> None:
        """Starts the function of this name in `actions/`."""
        from localspec_tui.chat.actions import chats, options, tools

        async def reported() -> None:
            with self.reporting():
                module = next(each for each in (chats, options, tools) if hasattr(each, action))
                await getattr(module, action)(self.conversation, argument)
            self.conversation.show_status()

        self.conversation.run_worker(reported())

    def arguments(self, command: str) -> dict[str, str]:
        from localspec_tui.chat.actions.options import arguments

        return arguments(self, command)

    async def begun(self) -> None:
        """Waits until every load that was asked for is queued, so that a message comes after it."""
        await self._begun.wait()
        async with self._choosing:
            pass

    def begin(self) -> None:
        """Called once the first screen is drawn, which loading would otherwise hold up."""
        for notice in self._notices:
            self.conversation.note(notice)
        for problem in filter(None, [self._problem, *self._server_problems]):
            self.conversation.note(problem, error=True)
        if self.defaults.theme and self.defaults.theme != self.theme:
            known = ", ".join(sorted(self.available_themes))
            self.conversation.note(f"There is no theme {self.defaults.theme}. Choose from {known}.")
        self.theme_changed_signal.subscribe(
            self.conversation, lambda theme: self._prefer("theme", theme.name)
        )
        self._start_model()
        self.toolbox.start()

    def new_chat(self) -> Chat:
        return Chat(self.history, self.defaults.chat.with_preset(self._preset))

    async def use_preset(self, preset: Preset) -> None:
        """Nothing is left of the last preset, or of what has been set since the start."""
        self.conversation.configure(self.defaults.chat.with_preset(preset), "system", *CHAT_OPTIONS)
        await self.begun()
        options = self.defaults.load | _for_any_model(self._flags) | preset.load
        if preset.model and preset.model != (self.loaded and self.loaded.reference):
            await self._choose(preset.model, _for_any_model(options) | preset.load)
        elif options != self.load_options:
            self.reload(options)

    async def use(self, name: str, options: dict[str, Any] | None = None) -> None:
        await self._choose(name, _for_any_model(self.load_options) | (options or {}))

    async def _choose(self, name: str, options: dict[str, Any], is_starter: bool = False) -> None:
        """Loads a model, after offering to download it if it is the catalog's."""
        from localspec_registry import library
        from localspec_registry.library import catalog

        running = self.conversation.stream if self._begun.is_set() else None
        async with self._choosing:
            try:
                if unfit := (await asyncio.to_thread(library.resolve, name)).info.unfit:
                    problem = f"{name} is {unfit}, and cannot chat. F4 lists the models that can."
                    raise localspec.LoadError(problem)
                installed = True
            except localspec.ModelNotFoundError:
                from localspec_tui.chat.screens.download import DownloadDialog

                if not (listed := catalog.find(name)):
                    raise
                if listed[0].is_head or listed[0].kind != "text":
                    problem = f"{name} cannot chat. F4 lists the models that can."
                    raise localspec.LoadError(problem) from None
                if (
                    answer := await self.push_screen_wait(DownloadDialog(listed[0], is_starter))
                ) is None:
                    if not (self.loaded or self.model_host.loading):
                        self.conversation.note("No model is loaded. F4 lists the models.")
                    return
                name, installed = answer, bool(answer)
            if installed:
                if running is self.conversation.stream:
                    self.conversation.stop_reply()
                self._load(name, options)
                return
        await self.choose_model()

    def reload(self, options: dict[str, Any]) -> None:
        """Loads the same model with other options."""
        if not self._name:
            raise localspec.LoadError("No model is loaded. Press F4 to choose one.")
        self.conversation.stop_reply()
        self._load(self._name, options)

    async def on_unmount(self) -> None:
        await self.toolbox.close()

    async def choose_model(self) -> None:
        from localspec_tui.chat.screens.models import ModelsScreen

        if choice := await self.push_screen_wait(ModelsScreen(self.loaded)):
            await self.use(choice.model, {"draft": choice.draft})

    def _first_chat(self, resume: bool) -> Chat:
        self._theme_before = self.history.preference("theme")
        self._model_before = self.history.preference("model")
        self._earlier_prompts = self.history.recent_prompts()
        latest = self.history.search() if resume else []
        return Chat.reopen(self.history, latest[0].id) if latest else self.new_chat()

    @work
    async def _start_model(self) -> None:
        recent = (self.conversation.chat.model, self.defaults.model, self._model_before)
        with self.reporting():
            name = self._requested or await asyncio.to_thread(
                starting_model, recent, self.defaults.model
            )
            chosen = name or await asyncio.to_thread(_starter)
            await self._choose(chosen, self.load_options, is_starter=not name)
        self._begun.set()

    def _load(self, name: str, options: dict[str, Any]) -> None:
        """If the load fails, the last model that was loaded comes back with its options."""
        self.loaded, self._name, self.load_options = None, name, options
        fallback = self._request(*self._last_loaded) if self._last_loaded else None
        load = self.model_host.load(self._request(name, options), fallback, self.defaults.load)
        self._finish_load(load)
        self.conversation.show_status()

    def _request(self, name: str, options: dict[str, Any]) -> ModelRequest:
        if (disk_cache := (self.defaults.load | self._flags).get("disk_cache")) is not None:
            options = {"disk_cache": disk_cache} | options
        return ModelRequest(name, options)

    def _server_lost(self) -> None:
        assert self._name
        self.conversation.note("The server has stopped, so the model is loaded again.")
        self._load(self._name, self.load_options)

    @work
    async def _finish_load(self, load: ModelLoad) -> None:
        screen = self.conversation
        [outcome] = await asyncio.gather(asyncio.wrap_future(load.result), return_exceptions=True)
        if load.cancelled:
            return
        for notice in load.notices:
            screen.note(notice)
        if load.failure and self._last_loaded:
            self._name, self.load_options = self._last_loaded
            screen.note(f"{load.failure}\nThe chat goes back to the earlier model.", error=True)
        if isinstance(outcome, ModelState):
            self.loaded, self._last_loaded = outcome, (load.name, self.load_options)
            self._prefer("model", outcome.reference)
            if outcome.device == "CPU" and not outcome.in_server:
                self._hint_at_gpu()
        else:
            screen.note(f"{outcome}\nF4 lists the models.", error=True)
        screen.model_changed()

    @on(ModelUpdated)
    def _model_updated(self, event: ModelUpdated) -> None:
        if self.loaded:  # Otherwise it is of the model that a load is replacing.
            self.loaded = event.loaded
            self.conversation.show_status()

    @work
    async def _hint_at_gpu(self) -> None:
        from localspec.api.internal import diagnosis
        from localspec_tui import hints

        hint = "This machine has a GPU that localspec is not using. Run `localspec doctor`."
        findings = await asyncio.to_thread(diagnosis.examine)
        if any(finding.about_gpu for finding in findings) and hints.is_new(hint):
            self.conversation.note(hint)

    @work
    async def hint_at_distilling(self, stats: localspec.Stats) -> None:
        from localspec_registry import library
        from localspec_tui import hints

        def advice(model: str) -> str:
            with contextlib.suppress(localspec.LocalspecError):
                installed = library.scan()
                return hints.about_distilling(library.resolve(model, installed), installed)
            return ""

        if self.loaded and not self.loaded.drafts and hints.lookup_gains_little(stats):
            hint = await asyncio.to_thread(advice, self.loaded.reference)
            if hint and hints.is_new(hint):
                self.conversation.note(hint)

    def _prefer(self, name: str, value: str) -> None:
        with self.reporting():
            self.history.prefer(name, value)


def _for_any_model(options: dict[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in options.items() if key not in ("draft", "lora", "projector")}


def _starter() -> str:
    from localspec.api import internal

    return internal.capacity.Capacity.here().recommend().name
