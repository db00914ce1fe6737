"""Filters a row of logits down to the tokens that may be drawn, looking at as few as it can."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.backend.interface import Ids, Logits, Row
from localspec.backend.sampling.chain import SamplerChain, TokenHistory
from localspec.backend.step.logits import top
from localspec.errors import DecodeError, GrammarError, OptionError
from localspec.options import RequestOptions

# How many of the best tokens are looked at, in turn, where some may fall out. A device keeps 64.
_WIDTHS = (64, 1024)
_MAX_DUMMIES = 256


class Constraint(Protocol):
    """A rule about which tokens may come next, such as a grammar."""

    @property
    def free(self) -> bool:
        """Whether it allows every token here."""

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        """Which of these tokens may come next. None stands for the whole vocabulary."""

    def accept(self, token: int) -> None: ...


class LogitsProcessor:
    """Applies a request's logit bias, its constraint and then its filters to a row.

    If only the best few logits can matter and no token changes the rules, `native_params` lets
    native code do the same.
    """

    def __init__(
        self,
        options: RequestOptions,
        size: int,
        constraint: Constraint | None,
        suppressed: Sequence[int],
        history: TokenHistory,
    ) -> None:
        self._chain = chain = SamplerChain(options, size, history)
        self._constraint, self._size, self._count = constraint, size, chain.top_k
        bias = {int(token): shift for token, shift in (options["logit_bias"] or {}).items()}
        if stray := [token for token in bias if not 0 <= token < size]:
            raise OptionError(f"logit_bias has the id {stray[0]}. Use ids from 0 to {size - 1}.")
        ends = history.tokenizer.end_tokens if history.tokenizer else ()
        self._ignored_ends = sorted(ends) if options["ignore_eos"] else []
        bias |= dict.fromkeys([*suppressed, *self._ignored_ends], -math.inf)
        # The tokens that may stand higher than their own logits put them.
        self._raised = {token for token, shift in bias.items() if shift > 0}
        self._lowered = len(bias) - len(self._raised)
        self._bias = np.zeros(size, np.float32) if bias else None
        if self._bias is not None:
            self._bias[list(bias)] = list(bias.values())
        least = min(options["presence_penalty"], options["frequency_penalty"])
        self._rewards_repeats = least < 0 or options["repeat_penalty"] < 1
        if options["repeat_penalty"] < 1:
            self._raised.update(token for token in history.prompt if token >= 0)
        banned = [token for token, shift in bias.items() if shift == -math.inf]
        is_simple = not (constraint or chain.penalises or chain.needs_whole_row)
        self.native_params = None
        if is_simple and len(banned) == len(bias) and self._count + len(banned) <= _WIDTHS[-1]:
            self.native_params = chain.native_params(options["temperature"], banned)

    def apply(self, row: Row, xtc: bool = False) -> tuple[Ids, Logits]:
        """Gives the remaining tokens and their logits. `xtc` says that XTC acts at this token."""
        constraint = self._constraint
        free = not constraint or constraint.free
        kept = self._unconstrained(row) if free else self._constrained(row)
        return self._chain.exclude_top_choices(*kept) if xtc else kept

    def accept(self, token: int) -> None:
        if self._chain.penalises:
            self._chain.accept(token)
            if self._rewards_repeats:
                self._raised.add(token)
        if self._constraint:
            self._constraint.accept(token)

    def _unconstrained(self, row: Row) -> tuple[Ids, Logits]:
        if self._chain.penalises or self._chain.needs_whole_row:
            return self._search(row, None)
        ids, logits, _ = self._best(row, self._count + self._lowered)
        return self._filtered(ids, logits)

    def _constrained(self, row: Row) -> tuple[Ids, Logits]:
        assert self._constraint
        chain = self._chain
        if self._count <= _MAX_DUMMIES and not (chain.typical or chain.needs_whole_row):
            # A token that these filters leave alone is still alone once others are forbidden.
            ids, logits = self._unconstrained(row)
            if len(ids) == 1 and self._constraint.allows(ids)[0]:
                return ids, logits
        return self._search(row, self._constraint)

    def _search(self, row: Row, constraint: Constraint | None) -> tuple[Ids, Logits]:
        """Looks at more and more of the best tokens, until the others cannot matter."""
        for width in () if self._chain.needs_whole_row else _WIDTHS:
            if width >= self._size or (self._chain.typical and width < self._count):
                continue
            ids, logits, floor = self._best(row, width)
            if constraint:
                allowed = constraint.allows(ids)
                ids, logits = ids[allowed], logits[allowed]
            if len(ids) and (kept := self._if_final(ids, logits, floor)):
                return kept
        ids, logits, _ = self._best(row, self._size)
        if constraint and len(ids):
            mask = constraint.allows(None)
            if not (allowed := mask[ids]).any():
                return self._end(mask)
            ids, logits = ids[allowed], logits[allowed]
        return self._filtered(ids, logits)

    def _end(self, mask: NDArray[np.bool_]) -> tuple[Ids, Logits]:
        """A grammar that is complete ends the reply even under `ignore_eos`."""
        if not (ends := [token for token in self._ignored_ends if mask[token]]):
            raise GrammarError(
                "The grammar allows no token that this model may write. Correct it.", None
            )
        return np.array(ends[:1]), np.zeros(1, np.float32)

    def _if_final(self, ids: Ids, logits: Logits, floor: float) -> tuple[Ids, Logits] | None:
        """Gives the result, unless the unchecked tokens, all below `floor`, could change it.

        To test that, dummy candidates are added at the highest logit that such a token could have.
        If the filters remove them all, the result is final. Where hundreds would be needed, fewer
        dummies carry the same probability, and so have a higher logit.
        """
        if self._chain.typical:
            # Any token of the top k moves the entropy, and with it the choice, either way.
            above = np.count_nonzero(self._chain.penalised(ids, logits) >= floor)
            return self._chain.apply(ids, logits) if above >= self._count else None
        kept = self._chain.apply(ids, logits)
        if self._count == 1:
            return kept if kept[1][0] >= floor else None
        count = min(self._count, _MAX_DUMMIES)
        dummies = np.full(count, floor + math.log(self._count / count), np.float32)
        crowded, _ = self._chain.apply(
            np.concatenate([ids, np.full(count, -1)]), np.concatenate([logits, dummies])
        )
        return kept if len(crowded) == len(kept[0]) and crowded.min() >= 0 else None

    def _best(self, row: Row, count: int) -> tuple[Ids, Logits, float]:
        """The best tokens, and all that could rise among them, with their biased logits.

        No other token's logit is above the third value.
        """
        floor = -math.inf
        if count >= self._size:
            ids, logits = np.arange(self._size), np.asarray(row)
        else:
            if self._raised:
                row = np.asarray(row)
            ids, logits = top(row, count)
            floor = float(logits[-1]) if len(ids) else floor
            if self._raised:
                ids = np.union1d(ids, list(self._raised))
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
        return self._chain.apply(ids, logits)
