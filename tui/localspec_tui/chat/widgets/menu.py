"""The list of completions above the message box."""

from textual.content import Content
from textual.widgets import OptionList

from localspec_tui.chat.completion import Completion
from localspec_tui.safe import safe


class Menu(OptionList, can_focus=False):
    def __init__(self) -> None:
        super().__init__(compact=True)
        self.completions: list[Completion] = []

    @property
    def chosen(self) -> Completion | None:
        return None if self.highlighted is None else self.completions[self.highlighted]

    def show(self, completions: list[Completion], choose_first: bool = False) -> None:
        if completions != self.completions:
            self.completions, self.display = completions, bool(completions)
            column = (
                max(
                    (len(completion.label) for completion in completions if completion.detail),
                    default=0,
                )
                + 2
            )
            self.set_options(
                Content.assemble(
                    safe(completion.label).replace("\n", " ").ljust(column),
                    (safe(completion.detail).replace("\n", " "), "not bold $foreground 60%"),
                    (f"  {completion.key}", "not bold $text-primary"),
                )
                for completion in completions
            )
        self.highlighted = 0 if completions and choose_first else None
