"""The dialogs that ask whether a tool may run, and whether servers may start."""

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


class ConsentDialog(Dialog[str]):
    """A dialog with no answer chosen at first, so that a stray Enter runs nothing."""

    AUTO_FOCUS = "OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    def __init__(self, question: str, details: dict[str, str], answers: dict[str, str]) -> None:
        super().__init__()
        self._question, self._details, self._answers = question, details, answers

    def compose(self) -> ComposeResult:
        lines = [
            Content.assemble((f"{safe(name)}: ", "$text-primary"), safe(text))
            for name, text in self._details.items()
        ]
        with Vertical(classes="dialog"):
            yield heading(self._question)
            with VerticalScroll(id="arguments", can_focus=False):
                yield Static(Content("\n").join(lines) if lines else "It has no arguments.")
            yield OptionList(*self._answers.values(), compact=True)
            yield Static("↓ and Enter choose · PgDn shows more · Esc stops", classes="hint")

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = None

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(self._answers)[event.option_index])

    def action_page(self, direction: int) -> None:
        box = self.query_one(VerticalScroll)
        box.scroll_relative(y=direction * box.size.height, animate=False)


class ApprovalDialog(ConsentDialog):
    def __init__(self, tool: McpTool, arguments: dict[str, Any]) -> None:
        always = "Always allow this tool" if tool.server.lasting else "Allow it in this window"
        super().__init__(
            f"Run {tool.name}, a tool of {tool.server.name}?",
            {name: _shown(value) for name, value in arguments.items()},
            {"once": "Run it", "always": always, "no": "Decline, and go on"},
        )


class ServersDialog(ConsentDialog):
    def __init__(self, file: str, servers: dict[str, str], may_keep: bool) -> None:
        always = {"always": "Start them now, and with every chat"} if may_keep else {}
        super().__init__(
            f"Start the servers of {file}? They act with your rights.",
            servers,
            {"once": "Start them in this window", **always, "no": "Start nothing"},
        )


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
