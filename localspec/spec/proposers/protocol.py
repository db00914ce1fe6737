"""The public drafter protocol."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class Drafter(Protocol):
    """A source of guesses of your own, for `load(drafters=[...])`.

    The target verifies every guess, so a drafter changes the speed and never the text. It is
    called before each step and is taken to cost nothing, so it should be quick.
    """

    def propose(self, tokens: Sequence[int], limit: int) -> Iterable[int | tuple[int, float]]:
        """Up to `limit` ids that may follow `tokens`, each alone or with a confidence of 0 to 1."""
