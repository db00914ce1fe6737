"""Draws the target's tokens."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from localspec.backend.interface import Ids, Logits, Row
from localspec.backend.sampling.chain import TokenHistory
from localspec.options import RequestOptions
from localspec.sampling.logits import Score, score, softmax
from localspec.sampling.noise import coin, gumbel
from localspec.sampling.processor import Constraint, LogitsProcessor


class Sampler:
    """Samples by adding Gumbel noise to the filtered logits and taking the largest.

    The noise is a hash of the seed, the position and the token. So a seed gives the same text
    however the steps fall, and a drafter can see the noise that the target will get. Whether XTC
    acts is a hash of the seed and the position too.

    With `logprobs`, `scores` has one for each output token, from the model's own logits.
    """

    def __init__(
        self,
        options: RequestOptions,
        vocabulary_size: int,
        constraint: Constraint | None = None,
        suppressed: Sequence[int] = (),
        history: TokenHistory | None = None,
    ) -> None:
        seed = secrets.randbits(64) if options["seed"] is None else options["seed"] % 2**64
        self.random = np.random.default_rng(seed)
        self._key = int(self.random.integers(2**63))
        self._options = options
        self._candidates = LogitsProcessor(
            options, vocabulary_size, constraint, suppressed, history or TokenHistory()
        )
        self.scores: list[Score] = []
        self._row: Row | None = None
        self._position = 0
        # How far below the best logit min-p cuts.
        self._reach = -math.log(max(options["min_p"], 1e-9))

    def draw(self, logits: Row) -> int:
        ids, kept = self._kept(logits)
        if len(ids) == 1:
            return int(ids[0])
        noise = np.multiply(gumbel(ids, self._counter(0)), self._options["temperature"])
        return int(ids[(kept + noise).argmax()])

    def distribution(self, logits: Row) -> dict[int, float]:
        """The probabilities that `draw` follows, given whether XTC acts here."""
        return self._normalised(*self._kept(logits))

    def accept(self, token: int) -> None:
        """Moves on past the output token of the last row. A rejected guess never comes here."""
        self._position += 1
        self._candidates.accept(token)
        if self._options["logprobs"] is not None and self._row is not None:
            self.scores.append(score(np.asarray(self._row), token, self._options["logprobs"]))

    def draft_probs(self, ids: Ids, logits: Logits, depth: int) -> list[float]:
        """A draft's belief in each token, given the noise of the draw `depth` tokens ahead."""
        scores, temperature = logits.tolist(), self._options["temperature"]
        if not temperature or self._options["verify"] == "rejection":
            return softmax(scores)
        # Noise lifts unlikely tokens to no purpose where min-p and top-p will have cut them.
        cut = scores[0] - self._reach + 1
        scores = [s if s > cut else s - 1.5 * (cut - s) for s in scores]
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

    def _kept(self, logits: Row) -> tuple[Ids, Logits]:
        self._row = logits
        chance = self._options["xtc_probability"]
        return self._candidates.of(logits, chance > 0 and coin(self._counter(0)) < chance)

    def _normalised(self, ids: Ids, logits: Logits) -> dict[int, float]:
        if not (temperature := self._options["temperature"]):
            return {int(ids[logits.argmax()]): 1.0}
        scores = [logit / temperature for logit in logits.tolist()]
        return dict(zip(ids.tolist(), softmax(scores), strict=True))

    def _counter(self, depth: int) -> int:
        return self._key + ((self._position + depth) << 32)
