"""A draft model, whose context follows the text lazily."""

import math

import numpy as np

from localspec.backend.kernels.shortlist import Shortlist
from localspec.decoding.context import MAX_ROWS, Context, Ids, Logits, shared_length
from localspec.decoding.curve import CostCurve
from localspec.decoding.logits import top
from localspec.drafters.base import Guess
from localspec.interrupt import Interrupt

CONSIDERED = 12
_GUESSES = 5
# So many of the target's best tokens at each position join the shortlist.
_RUNNERS_UP = 16
# Attention leans on a text's first tokens, so they are read even when its middle is skipped.
_OPENING = 4


class DraftModel:
    """The context's first `_settled` tokens stand for the text's first `_read`.

    The two differ once part of the text has been skipped, from `_gap` on. After the settled tokens
    come guesses, and `_tops` has the best logits after each position that had an output.
    `allowance` is the most tokens that the next pass may read to catch up.
    """

    def __init__(
        self,
        name: str,
        context: Context,
        curve: CostCurve,
        target_vocabulary_size: int,
        shortlist: Shortlist | None = None,
    ) -> None:
        self.name = name
        self.context = context
        self.curve = curve
        self._shortlist = shortlist
        self.prompt_seconds = 0.0
        self.hits = self.tries = 0
        self._shared_ids = min(context.vocabulary_size, target_vocabulary_size)
        self.begin([], 0, Interrupt())

    def begin(self, text: list[int], prompt_length: int, interrupt: Interrupt) -> None:
        self.context.watch(interrupt)
        self.allowance = self.context.size
        self._text, self._prompt_length = text, prompt_length
        self._aligned = False
        self._settled = self._read = 0
        self._gap: int | None = None
        self._tops: dict[int, tuple[Ids, Logits]] = {}

    def advance(self) -> None:
        """Settles the guesses that have since become text. No pass is run."""
        if not self._aligned:
            self.context.recover()
            self._aligned = True
            if self._shortlist:
                self._shortlist.reset()
                self._shortlist.add(self._text)
        ahead = self.context.tokens[self._settled :]
        unread = self._own(self._text[self._read : self._read + len(ahead)])
        right = shared_length(ahead, unread)
        self._settled, self._read = self._settled + right, self._read + right
        self._tops = {end: best for end, best in self._tops.items() if end >= self._settled}

    def lag(self) -> int:
        return len(self._text) - self._read

    def skipped(self) -> int:
        return self._read - self._settled

    def has_room(self) -> bool:
        return len(self._text) < self.context.size

    def knows(self, path: tuple[int, ...]) -> bool:
        """Whether the logits after the text and `path` are at hand."""
        end = self._settled + len(path)
        return (
            end in self._tops
            and not self.lag()
            and self.context.tokens[self._settled : end] == self._own(path)
        )

    def rows_for(self, path: tuple[int, ...]) -> int:
        """The rows of a pass down `path`. A longer lag is an investment that is judged apart."""
        if self.lag():
            return 1 + len(path)
        return max(1, len(path) - shared_length(self.context.tokens[self._settled :], path))

    def run(self, path: tuple[int, ...]) -> None:
        """Catches up with the text, and gets the logits along `path`."""
        known = 0
        while known <= len(path) and self.knows(path[:known]):
            known += 1
        if known > len(path):
            return
        context, began = self.context, self.context.seconds
        unread, of_prompt = self._unread()
        # Where the text's last token is held but its logits are not, it is run again.
        start = self._settled if unread else self._settled + known - 1
        rows = context.tokens[start : self._settled] + unread + self._own(path[max(0, known - 1) :])
        self._tops = {end: best for end, best in self._tops.items() if end <= start}
        rows = context.truncate(start) + rows
        self._settled, self._read = self._settled + len(unread), len(self._text)
        # At the very end of its context the model has no view of the deeper nodes.
        rows = rows[: context.size - len(context.tokens)]
        count, length = len(rows), len(context.tokens)
        if context.recurrent and (certain := self._settled - length) >= 0:
            self._feed(rows[:certain])
            context.checkpoint(lasting=of_prompt > 0)
            rows = rows[certain:]
        self._feed(rows)
        seconds = context.seconds - began
        if of_prompt:
            self.prompt_seconds += seconds * of_prompt / count
        elif count:
            self.curve.observe(count, length, seconds)

    def top(self, path: tuple[int, ...]) -> tuple[Ids, Logits]:
        return self._tops[self._settled + len(path)]

    def best(self, path: tuple[int, ...]) -> int:
        return int(self.top(path)[0][0])

    def guesses(self, ids: Ids, beliefs: list[float]) -> list[Guess]:
        ranked = sorted(zip(beliefs, ids.tolist(), strict=True), reverse=True)[:_GUESSES]
        entropy = -sum(belief * math.log(belief) for belief in beliefs if belief > 0)
        return [
            (token, (1.0, math.log(belief) / 2, -math.log(1.002 - belief) / 2, not rank, entropy))
            for rank, (belief, token) in enumerate(ranked)
            if belief > 0.005
        ]

    def learn(self, path: tuple[int, ...], actual: int, target_logits: Logits) -> None:
        """Counts towards the pair's measured acceptance, and notes what the text may turn to."""
        if self._shortlist:
            self._shortlist.add(np.append(top(target_logits, _RUNNERS_UP)[0], actual))
        if self.knows(path):
            self.hits += self.best(path) == actual
            self.tries += 1

    def retime(self) -> None:
        """Times one pass without catching up, to see whether the model has become cheaper."""
        context = self.context
        self._tops = {}
        held = min(len(context.tokens), context.size - 1)
        context.truncate(held)
        context.checkpoint(lasting=False)
        length, began = len(context.tokens), context.seconds
        context.feed([0])
        self.curve.rescale((context.seconds - began) / self.curve.times(length)[0])
        context.truncate(length)
        if len(context.tokens) < self._settled:
            self._settled = self._read = 0

    def _unread(self) -> tuple[list[int], int]:
        """The tokens to catch up on within the allowance, and how many are the prompt's."""
        text = self._text
        if self._gap is not None and len(text) - self._gap <= self.allowance:
            self._settled = self._read = self._gap
            self._gap = None
        start, opening = self._read, []
        if self.lag() > self.allowance + _OPENING:
            opening = text[start:_OPENING]
            start = len(text) - self.allowance
            if self._gap is None:
                self._gap = self._read + len(opening)
        return self._own(opening + text[start:]), max(0, self._prompt_length - start)

    def _feed(self, rows: list[int]) -> None:
        if not rows:
            return
        end = len(self.context.tokens) + len(rows)
        outputs = min(len(rows), end - self._settled + 1, MAX_ROWS)
        for back, logits in enumerate(self.context.feed(rows, outputs)[::-1]):
            best = top(logits[: self._shared_ids], CONSIDERED)
            if len(best[0]):
                self._tops[end - back] = best

    def _own(self, tokens: list[int] | tuple[int, ...]) -> list[int]:
        """Id 0 stands in for any that only the target's vocabulary has."""
        return [token if token < self._shared_ids else 0 for token in tokens]
