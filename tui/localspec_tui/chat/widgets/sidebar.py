"""The list of earlier chats."""

import datetime
from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Input, OptionList, Static

from localspec_tui.chat.app_protocol import AppProtocol
from localspec_tui.chat.history import ChatSummary
from localspec_tui.safe import safe


class Sidebar(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down", "move(1)", show=False),
        Binding("up", "move(-1)", show=False),
        Binding("ctrl+e", "ask('rename')", show=False, priority=True),
        Binding("ctrl+d", "ask('delete')", show=False, priority=True),
    ]

    def __init__(self, chat_app: AppProtocol) -> None:
        super().__init__()
        self._chat_app = chat_app
        self._chats: Sequence[ChatSummary] = ()

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Search chats", compact=True)
        options = OptionList(compact=True)
        options.can_focus = False
        yield options
        yield Static("↵ open  ^e rename  ^d delete", classes="hint")

    def on_input_changed(self) -> None:
        with self._chat_app.reporting():
            self.list_chats()

    def list_chats(self) -> None:
        chats = self._chats = self._chat_app.history.search(self.query_one(Input).value)
        options = self.query_one(OptionList)
        options.set_options(
            Content.assemble(
                (f"{datetime.datetime.fromtimestamp(chat.updated):%d %b} ", "dim"), safe(chat.title)
            )
            for chat in chats
        )
        options.highlighted = 0 if chats else None

    def action_move(self, step: int) -> None:
        options = self.query_one(OptionList)
        if options.highlighted is not None:
            options.highlighted = max(0, options.highlighted + step)

    def action_ask(self, action: str) -> None:
        if (index := self.query_one(OptionList).highlighted) is not None:
            self._chat_app.perform(f"{action}_chat", self._chats[index])

    def on_input_submitted(self) -> None:
        self.action_ask("open")

    def on_option_list_option_selected(self) -> None:
        self.action_ask("open")
