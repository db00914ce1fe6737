"""The dialog that asks whether a tool may run."""

import json
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import OptionList, Static

from localspec_tui.chat.screens.dialogs import Dialog, heading
from localspec_tui.chat.tools import McpTool
from localspec_tui.safe import safe

_ANSWERS = {"once": "Run it", "always": "Always allow this tool", "no": "Decline, and go on"}


class ApprovalDialog(Dialog[str]):
    """A dialog with no answer chosen at first, so that a stray Enter runs nothing."""

    AUTO_FOCUS = "OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    def __init__(self, tool: McpTool, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._tool, self._arguments = tool, arguments

    def compose(self) -> ComposeResult:
        lines = [
            Content.assemble((f"{safe(name)}: ", "$text-primary"), safe(_shown(value)))
            for name, value in self._arguments.items()
        ]
        with Vertical(classes="dialog"):
            yield heading(f"Run {self._tool.name}, a tool of {self._tool.server.name}?")
            with VerticalScroll(id="arguments", can_focus=False):
                yield Static(Content("\n").join(lines) if lines else "It has no arguments.")
            yield OptionList(*_ANSWERS.values(), compact=True)
            yield Static("↓ and Enter choose · PgDn shows more · Esc stops", classes="hint")

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = None

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(_ANSWERS)[event.option_index])

    def action_page(self, direction: int) -> None:
        box = self.query_one(VerticalScroll)
        box.scroll_relative(y=direction * box.size.height, animate=False)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
