"""Small dialogs. Esc answers each of them with None."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from localspec_tui.safe import safe

T = TypeVar("T")


class Dialog(ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+c", "leave", "Back")]

    def action_leave(self) -> None:
        self.dismiss(None)


def heading(text: str) -> Static:
    return Static(safe(text), markup=False, classes="heading")


class ChoiceDialog(Dialog[int]):
    def __init__(self, question: str, choices: Sequence[str], start: int = 0) -> None:
        super().__init__()
        self._question, self._choices, self._start = question, choices, start

    def compose(self) -> ComposeResult:
        lines = (Content(" ".join(safe(choice[:300]).split())) for choice in self._choices)
        with Vertical(classes="dialog"):
            yield heading(self._question)
            yield OptionList(*lines, compact=True)

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = self._start

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class TextDialog(Dialog[str]):
    def __init__(self, question: str, answer: str = "", secret: bool = False) -> None:
        super().__init__()
        self._question, self._answer, self._secret = question, answer, secret

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield heading(self._question)
            yield Input(safe(self._answer), password=self._secret, compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)


async def pick(app: App[Any], question: str, words: dict[str, str]) -> str:
    """One of the words, which come with descriptions; empty if the user leaves."""
    labels = [f"{word} ({detail})" if detail else word for word, detail in words.items()]
    picked = await app.push_screen_wait(ChoiceDialog(question, labels))
    return "" if picked is None else list(words)[picked]
