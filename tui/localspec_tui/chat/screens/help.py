"""The dialog of F1, which lists the keys and the commands."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from localspec_tui.chat.screens.dialogs import Dialog, heading

_TYPING = (
    ("Enter", "Send"),
    ("Ctrl+J", "New line; in some terminals Shift+Enter too"),
    ("Up, Down", "Earlier prompts"),
    ("PgUp, PgDn", "Scroll"),
    ("/ and @", "A menu of commands, or of files to attach"),
    ("Esc", "Stop the reply and keep it; or give up an edit"),
    ("Ctrl+C", "Stop the reply; or copy the selection"),
    ("Ctrl+D", "Quit, if the box is empty"),
    ("Ctrl+P", "Command palette"),
)


class HelpDialog(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("f1", "leave", show=False)]

    def __init__(self, commands: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._commands = commands

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            for title, rows in (("Keys", _TYPING), ("Commands", self._commands)):
                width = max(len(name) for name, _ in rows) + 2
                lines = (Content.assemble((n.ljust(width), "$text-primary"), t) for n, t in rows)
                yield heading(title)
                yield Static(Content("\n").join(lines), classes="section")
