"""From a row of logits to the tokens that may be drawn, looking at as few as will do."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.backend.filters import PENALTY_WINDOW, Filters
from localspec.errors import DecodeError, GrammarError, OptionError
from localspec.options import RequestOptions
from localspec.passes.context import Ids, Logits, Row
from localspec.sampling.logits import among_best, top

# How many of the best tokens a constraint is asked about, in turn. A device keeps 64.
_WIDTHS = (64, 1024)
_MOST_STAND_INS = 256


class Constraint(Protocol):
    @property
    def free(self) -> bool:
        """Whether it allows every token here."""

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        """Which of these tokens may come next. None stands for the whole vocabulary."""

    def accept(self, token: int) -> None: ...


class Candidates:
    """Gives what the bias, the constraint and then the filters would leave of the whole row."""

    def __init__(
        self,
        options: RequestOptions,
        size: int,
        constraint: Constraint | None,
        suppressed: Sequence[int],
    ) -> None:
        self._filters, self._constraint, self._size = Filters(options, size), constraint, size
        self._count = min(size, (options["top_k"] or size) if options["temperature"] else 1)
        bias = {int(token): shift for token, shift in (options["logit_bias"] or {}).items()}
        if stray := [token for token in bias if not 0 <= token < size]:
            raise OptionError(f"logit_bias has the id {stray[0]}. Use ids from 0 to {size - 1}.")
        bias |= dict.fromkeys(suppressed, -math.inf)
        self._raised = [token for token, shift in bias.items() if shift > 0]
        self._lowered = len(bias) - len(self._raised)
        self._bias = np.zeros(size, np.float32) if bias else None
        if self._bias is not None:
            self._bias[list(bias)] = list(bias.values())
        penalties = options["presence_penalty"], options["frequency_penalty"]
        penalised = options["repeat_penalty"] != 1 or any(penalties)
        self._recent = deque[int](maxlen=PENALTY_WINDOW if penalised else 0)

    def of(self, row: Row) -> tuple[Ids, Logits]:
        if not self._constraint or self._constraint.free:
            return self._unconstrained(row)
        if self._count <= _MOST_STAND_INS:
            # A token that the filters leave alone is still alone once others are forbidden.
            ids, logits = self._unconstrained(row)
            if len(ids) == 1 and self._constraint.allows(ids)[0]:
                return ids, logits
        return self._constrained(row, self._constraint)

    def accept(self, token: int) -> None:
        if self._recent.maxlen:
            self._recent.append(token)
            self._filters.accept(token)
        if self._constraint:
            self._constraint.accept(token)

    def _unconstrained(self, row: Row) -> tuple[Ids, Logits]:
        greedy = self._count == 1 and self._bias is None and not self._recent
        if greedy and isinstance(row, np.ndarray) and math.isfinite(row[best := row.argmax()]):
            return np.array([best]), row[best : best + 1]
        ids, logits, _ = self._best(row, self._count, len(self._recent) + self._lowered)
        return self._filtered(ids, logits)

    def _constrained(self, row: Row, constraint: Constraint) -> tuple[Ids, Logits]:
        for width in (width for width in _WIDTHS if width < self._size):
            ids, logits, floor = self._best(row, width, ordered=True)
            allowed = constraint.allows(ids)
            if allowed.any() and (kept := self._settled(ids[allowed], logits[allowed], floor)):
                return kept
        ids, logits, _ = self._best(row, self._size)
        allowed = constraint.allows(None)[ids]
        if len(ids) and not allowed.any():
            raise GrammarError("The grammar allows no token that this model may write. Correct it.")
        return self._filtered(ids[allowed], logits[allowed])

    def _settled(self, ids: Ids, logits: Logits, floor: float) -> tuple[Ids, Logits] | None:
        """The result, if no tokens below `floor` could change it.

        The most that they could do is what enough stand-ins at the floor do. Beyond a few hundred,
        fewer stand-ins carry the same probability, and so stand higher.
        """
        kept = self._filters.apply(ids, logits)
        if self._count == 1:
            return kept if kept[1][0] >= floor else None
        count = min(self._count, _MOST_STAND_INS)
        stand_ins = np.full(count, floor + math.log(self._count / count), np.float32)
        crowded, _ = self._filters.apply(
            np.concatenate([ids, np.full(count, -1)]), np.concatenate([logits, stand_ins])
        )
        return kept if len(crowded) == len(kept[0]) and crowded.min() >= 0 else None

    def _best(
        self, row: Row, count: int, spare: int = 0, ordered: bool = False
    ) -> tuple[Ids, Logits, float]:
        """The best tokens, and all that could rise among them, with their biased logits.

        If `ordered`, no other token's logit is above the third value.
        """
        floor = -math.inf
        if count + spare >= self._size:
            ids, logits = np.arange(self._size), np.asarray(row)
        else:
            if rising := [*self._recent, *self._raised]:
                row = np.asarray(row)
            ids, logits = (top if ordered else among_best)(row, count + spare)
            floor = float(logits[-1]) if len(ids) else floor
            if rising:
                ids = np.union1d(ids, rising)
                logits = np.asarray(row)[ids]
        if self._bias is not None:
            logits = logits + self._bias[ids]
        if not math.isfinite(logits.sum()):
            usable = np.isfinite(logits)
            ids, logits = ids[usable], logits[usable]
        return ids, logits, floor

    def _filtered(self, ids: Ids, logits: Logits) -> tuple[Ids, Logits]:
        if not len(ids):
            raise DecodeError("The model gave no usable logits. Its file may be damaged.")
        return self._filters.apply(ids, logits)
