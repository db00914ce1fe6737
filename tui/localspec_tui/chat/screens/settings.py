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

_ABOUT_EMPTY_FIELDS = "An empty field has the default that it shows."


class SettingsForm(Dialog[ChatSettings]):
    AUTO_FOCUS = "TextArea"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "save", "Save")]

    def __init__(self, settings: ChatSettings, recommended: dict[str, object]) -> None:
        super().__init__()
        self._settings, self._recommended = settings, recommended
        self._errors: dict[str, str] = {}

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog", can_focus=False):
            yield heading("Settings of this chat")
            yield TextArea(safe(self._settings.system), placeholder="System prompt", compact=True)
            with Grid(id="options"):
                for name, option in CHAT_OPTIONS.items():
                    default = self._recommended.get(name, option.default)
                    yield Label(name)
                    yield Input(
                        as_typed(self._settings.options.get(name, "")),
                        placeholder="unset" if default is None else as_typed(default),
                        id=name,
                        compact=True,
                    )
            yield Static(_ABOUT_EMPTY_FIELDS, id="problem", markup=False)
            yield Static("Tab next field · Ctrl+S save · Esc discard", classes="hint")

    def on_descendant_focus(self) -> None:
        self._explain()

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._errors.pop(event.input.id or "", None):
            self._explain()

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self) -> None:
        settings = ChatSettings(self.query_one(TextArea).text.strip())
        for name in CHAT_OPTIONS:
            field = self.query_one(f"#{name}", Input)
            try:
                settings = settings.with_typed(name, field.value)
            except OptionError as error:
                self._errors = {name: safe(error)}
                self.set_focus(field)
                self._explain()
                return
        self.dismiss(settings)

    def _explain(self) -> None:
        """Says what is wrong with the field that has the focus, or else what it is for."""
        name = (self.focused.id if self.focused else None) or ""
        about = f"{name}: {CHAT_OPTIONS[name].help}" if name else _ABOUT_EMPTY_FIELDS
        line = self.query_one("#problem", Static).set_class(name in self._errors, "error")
        line.update(self._errors.get(name, about))


def as_typed(value: object) -> str:
    """An option's value as the user would type it."""
    return json.dumps(value, default=str) if isinstance(value, list | tuple | bool) else str(value)
