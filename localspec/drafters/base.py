"""What drafters say, and the shape of those that cost nothing."""

from dataclasses import dataclass, field
from typing import Protocol

FEATURES = 5

Guess = tuple[int, tuple[float, float, float, float, float]]
"""A token, and numbers that bear on whether it is right. The first of them is always 1."""


@dataclass(slots=True)
class Evidence:
    """What each drafter said of one position, its best guess first, and the chances drawn."""

    level: int
    guesses: dict[str, list[Guess]]
    chances: dict[int, float] = field(default_factory=dict)

    def source_of(self, token: int) -> str:
        """Who gets the credit: the last drafter, and so the dearest, to have put it first."""
        backers = [name for name, said in self.guesses.items() if said[0][0] == token] or [
            name for name, said in self.guesses.items() if any(token == guess[0] for guess in said)
        ]
        kind = backers[-1].partition(":")[0]
        return kind if kind in ("draft", "custom") else "lookup"


class FreeDrafter(Protocol):
    """A drafter so cheap that it is asked at every node."""

    name: str

    def begin(self, text: list[int]) -> None:
        """Takes the list that will hold the request's tokens. Must cost next to nothing."""

    def advance(self) -> None:
        """Called before a step's guesses, when the text has grown."""

    def guess(self, path: tuple[int, ...]) -> list[Guess]:
        """What may follow the text and then `path`."""
