"""The list of completions above the message box."""

from textual.content import Content
from textual.widgets import OptionList

from localspec_tui.chat.completion import Offer
from localspec_tui.safe import safe


class Menu(OptionList, can_focus=False):
    def __init__(self) -> None:
        super().__init__(compact=True)
        self.offers: list[Offer] = []

    @property
    def chosen(self) -> Offer | None:
        return None if self.highlighted is None else self.offers[self.highlighted]

    def offer(self, offers: list[Offer], choose_first: bool = False) -> None:
        if offers != self.offers:
            self.offers, self.display = offers, bool(offers)
            column = max((len(offer.label) for offer in offers if offer.detail), default=0) + 2
            self.set_options(
                Content.assemble(
                    safe(offer.label).replace("\n", " ").ljust(column),
                    (safe(offer.detail).replace("\n", " "), "not bold $foreground 60%"),
                    (f"  {offer.key}", "not bold $text-primary"),
                )
                for offer in offers
            )
        self.highlighted = 0 if offers and choose_first else None
