"""Remembers what the target expected after each token, from rows that were verified anyway."""

import math

from localspec.decoding.context import Logits
from localspec.decoding.logits import softmax, top
from localspec.drafters.base import Guess

_KEPT_ENTRIES = 20_000
_CONSIDERED, _KEPT = 6, 3


class Successors:
    name = "successors"

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], list[tuple[int, float]]] = {}
        self._text: list[int] = []

    def begin(self, text: list[int]) -> None:
        self._text = text

    def advance(self) -> None:
        """Rows arrive through `remember`."""

    def remember(self, last_two: tuple[int, ...], logits: Logits) -> None:
        if len(self._after) > _KEPT_ENTRIES:
            self._after = dict(list(self._after.items())[_KEPT_ENTRIES // 2 :])
        ids, best = top(logits, _CONSIDERED)
        expected = list(zip(ids.tolist(), softmax(best.tolist()), strict=True))[:_KEPT]
        if expected:
            self._after[last_two] = self._after[last_two[-1:]] = expected

    def guess(self, path: tuple[int, ...]) -> list[Guess]:
        last_two = (*self._text[-2:], *path)[-2:]
        paired = float(last_two in self._after)
        return [
            (token, (1.0, math.log(share), share, paired, paired * share))
            for token, share in self._after.get(last_two if paired else last_two[-1:], ())
            if share > 0.1
        ]

    def clear(self) -> None:
        self._after.clear()
