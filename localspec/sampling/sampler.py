"""Draws the target's tokens."""

import math
import secrets
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from localspec.backend.filters import PENALTY_WINDOW, Filters
from localspec.errors import DecodeError
from localspec.options import RequestOptions
from localspec.passes.context import Ids, Logits, Row
from localspec.sampling.logits import among_best, softmax, top
from localspec.sampling.noise import gumbel


class Constraint(Protocol):
    def mask(self, logits: Logits) -> Logits:
        """The logits with the forbidden tokens at minus infinity."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """Samples by adding Gumbel noise to the filtered logits and taking the largest.

    The noise is a hash of the seed, the position and the token. So a seed gives the same text
    however the steps fall, and a drafter can see the noise that the target will get.
    """

    def __init__(
        self,
        options: RequestOptions,
        vocabulary_size: int,
        constraint: Constraint | None = None,
        suppressed: Sequence[int] = (),
    ) -> None:
        seed = secrets.randbits(64) if options["seed"] is None else options["seed"] % 2**64
        self.random = np.random.default_rng(seed)
        self._key = int(self.random.integers(2**63))
        self._options = options
        self._filters = Filters(options, vocabulary_size)
        self._constraint, self._suppressed = constraint, list(suppressed)
        penalties = options["presence_penalty"], options["frequency_penalty"]
        self._penalised = options["repeat_penalty"] != 1 or any(penalties)
        self._recent = deque[int](maxlen=PENALTY_WINDOW if self._penalised else 0)
        self._position = 0
        # How far below the best logit min-p cuts.
        self._reach = -math.log(max(options["min_p"], 1e-9))

    def draw(self, logits: Row) -> int:
        filtered = self._penalised or self._constraint or self._suppressed
        if not (self._options["temperature"] or filtered) and isinstance(logits, np.ndarray):
            best = int(logits.argmax())
            if math.isfinite(logits[best]):
                return best
        ids, kept = self._candidates(logits)
        if len(ids) == 1:
            return int(ids[0])
        noise = np.multiply(gumbel(ids, self._counter(0)), self._options["temperature"])
        return int(ids[(kept + noise).argmax()])

    def distribution(self, logits: Row) -> dict[int, float]:
        """The probabilities that `draw` follows."""
        return self._normalised(*self._candidates(logits))

    def accept(self, token: int) -> None:
        """Moves on past an output token. A rejected guess never comes here."""
        self._position += 1
        if self._penalised:
            self._recent.append(token)
            self._filters.accept(token)
        if self._constraint:
            self._constraint.accept(token)

    def foresee(self, ids: Ids, logits: Logits, depth: int) -> list[float]:
        """A draft's belief in each token, given the noise of the draw `depth` tokens ahead."""
        scores, temperature = logits.tolist(), self._options["temperature"]
        if not temperature or self._options["verify"] == "rejection":
            return softmax(scores)
        # Noise lifts unlikely tokens to no purpose where min-p and top-p will have cut them.
        cut = scores[0] - self._reach + 1
        scores = [score if score > cut else score - 1.5 * (cut - score) for score in scores]
        noises = gumbel(ids, self._counter(depth))
        return softmax([s + temperature * noise for s, noise in zip(scores, noises, strict=True)])

    def proposal(self, ids: Ids, logits: Logits) -> dict[int, float]:
        """The distribution that a draft draws from under the rejection rule."""
        likely = logits >= logits[0] - self._reach
        return self._normalised(ids[likely], logits[likely])

    def pick(self, weights: dict[int, float]) -> int:
        """A draw that is independent of the noise."""
        bounds = np.cumsum(list(weights.values()))
        return list(weights)[int(bounds.searchsorted(self.random.random() * bounds[-1]))]

    def _candidates(self, row: Row) -> tuple[Ids, Logits]:
        if self._constraint:
            row = self._constraint.mask(np.asarray(row))
        count = self._options["top_k"] if self._options["temperature"] else 1
        if count and not self._recent:
            ids, logits = among_best(row, count + len(self._suppressed))
        else:
            row = np.asarray(row)
            # Penalties move only recent tokens, so the best after them are among these.
            more = len(self._recent) + len(self._suppressed)
            ids = (
                np.union1d(top(row, count + more)[0], self._recent)
                if count
                else np.arange(len(row))
            )
            logits = row[ids]
        if self._suppressed or not math.isfinite(logits.sum()):
            usable = np.isfinite(logits) & ~np.isin(ids, self._suppressed)
            ids, logits = ids[usable], logits[usable]
        if not len(ids):
            raise DecodeError("The model gave no usable logits. Its file may be damaged.")
        return self._filters.apply(ids, logits)

    def _normalised(self, ids: Ids, logits: Logits) -> dict[int, float]:
        if not (temperature := self._options["temperature"]):
            return {int(ids[logits.argmax()]): 1.0}
        scores = [logit / temperature for logit in logits.tolist()]
        return dict(zip(ids.tolist(), softmax(scores), strict=True))

    def _counter(self, depth: int) -> int:
        return self._key + ((self._position + depth) << 32)
