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

_KEYS = "↵ open  ^e rename  ^d delete"
_BEFORE_MATCH = 10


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
        yield Static(_KEYS, classes="hint")

    def on_input_changed(self) -> None:
        with self._chat_app.reporting():
            self.list_chats()

    def list_chats(self) -> None:
        chats = self._chats = self._chat_app.history.search(self.query_one(Input).value)
        options = self.query_one(OptionList)
        options.set_options(map(_label, chats))
        options.highlighted = 0 if chats else None
        self.query_one(".hint", Static).update(_KEYS if chats else "No chat was found.")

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


def when_text(changed: datetime.datetime, now: datetime.datetime) -> str:
    """The time for today, the day for the last twelve months, and else the year."""
    if changed.date() == now.date():
        return f"{changed:%H:%M}"
    return f"{changed:%d %b}" if (now - changed).days < 364 else f"{changed:%Y}"


def _label(chat: ChatSummary) -> Content:
    when = when_text(datetime.datetime.fromtimestamp(chat.updated), datetime.datetime.now())
    label = Content.assemble((f"{when:>6} ", "dim"), safe(chat.title))
    if not chat.snippet:
        return label
    parts = enumerate(chat.snippet.starting_within(_BEFORE_MATCH).parts)
    styles = ("not bold $foreground 60%", "bold $text-warning")
    return Content.assemble(label, "\n ", *((safe(part), styles[at % 2]) for at, part in parts))
