"""The public protocol for a drafter of the user's own."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class Drafter(Protocol):
    """A source of draft tokens of your own, for `load(drafters=[...])`.

    The target verifies every draft token, so a drafter changes the speed and never the text. It is
    called before each step and is taken to cost nothing, so it should be quick.
    """

    def propose(self, tokens: Sequence[int], limit: int) -> Iterable[int | tuple[int, float]]:
        """Up to `limit` ids that may follow `tokens`, each alone or with a confidence of 0 to 1."""
