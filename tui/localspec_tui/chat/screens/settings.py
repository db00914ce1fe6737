"""The form for one chat's system prompt, sampling and speculation."""

import json
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, VerticalScroll
from textual.widgets import Input, Label, Static, TextArea

from localspec import OptionError
from localspec.settings.values import CHAT_OPTIONS, ChatSettings
from localspec_tui.chat.screens.dialogs import Dialog, heading
from localspec_tui.safe import safe


class SettingsForm(Dialog[ChatSettings]):
    AUTO_FOCUS = "TextArea"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "save", "Save")]

    def __init__(self, settings: ChatSettings, recommended: dict[str, object]) -> None:
        super().__init__()
        self._settings, self._recommended = settings, recommended

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog", can_focus=False):
            yield heading("Settings of this chat")
            yield TextArea(safe(self._settings.system), placeholder="System prompt", compact=True)
            with Grid(id="options"):
                for name, option in CHAT_OPTIONS.items():
                    yield Label(name)
                    yield Input(
                        as_typed(self._settings.options.get(name, "")),
                        placeholder=as_typed(self._recommended.get(name, option.default)),
                        id=name,
                        compact=True,
                    )
            yield Static("speculation: auto, off, lookup or a length", id="problem", markup=False)
            yield Static("Tab next field · Ctrl+S save · Esc discard", classes="hint")

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self) -> None:
        settings = ChatSettings(self.query_one(TextArea).text.strip())
        for name in CHAT_OPTIONS:
            field = self.query_one(f"#{name}", Input)
            try:
                settings = settings.with_typed(name, field.value)
            except OptionError as error:
                self.query_one("#problem", Static).add_class("error").update(safe(error))
                field.focus()
                return
        self.dismiss(settings)


def as_typed(value: object) -> str:
    """An option's value as the user would type it."""
    return json.dumps(value, default=str) if isinstance(value, list | tuple | bool) else str(value)
