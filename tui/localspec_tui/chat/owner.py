"""What the conversation screen and the actions need of the app."""

from contextlib import AbstractContextManager
from typing import Protocol

from localspec_tui.chat.history import History, Summary
from localspec_tui.chat.runner import Loaded, Runner
from localspec_tui.chat.settings import Defaults


class Owner(Protocol):
    defaults: Defaults
    history: History
    runner: Runner
    reads_ahead: bool
    loaded: Loaded | None
    loading: str

    def begin(self) -> None: ...

    def perform(self, action: str, argument: str | Summary) -> None: ...

    def reporting(self) -> AbstractContextManager[None]: ...

    async def use(self, name: str) -> None: ...

    async def choose_model(self) -> None: ...
