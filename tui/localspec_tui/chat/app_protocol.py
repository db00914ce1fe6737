"""The part of the app that the screens and the actions use, which keeps them from importing it."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from localspec import Stats
from localspec.settings.values import Defaults, Preset
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import ChatSummary, History
from localspec_tui.chat.model_host import ModelHost, ModelState
from localspec_tui.chat.tools import Toolbox


class AppProtocol(Protocol):
    defaults: Defaults
    history: History
    model_host: ModelHost
    toolbox: Toolbox
    reads_ahead: bool
    loaded: ModelState | None
    load_options: dict[str, Any]

    def begin(self) -> None: ...

    async def begun(self) -> None: ...

    def perform(self, action: str, argument: str | ChatSummary) -> None: ...

    def arguments(self, command: str) -> dict[str, str]: ...

    def reporting(self) -> AbstractContextManager[None]: ...

    def hint_at_distilling(self, stats: Stats) -> object: ...

    def new_chat(self) -> Chat: ...

    async def use_preset(self, preset: Preset) -> None: ...

    async def use(self, name: str, options: dict[str, Any] | None = None) -> None: ...

    def reload(self, options: dict[str, Any]) -> None: ...

    async def choose_model(self) -> None: ...
