"""Samples the target's tokens."""

import ctypes
import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.backend.interface import MAX_OUTPUTS, Ids, Logits, Outputs, Row, TopKLogits
from localspec.backend.sampling.chain import TokenHistory
from localspec.backend.step.functions import functions, int32s
from localspec.backend.step.logits import BestLogits, DraftProbs, row_arguments, top
from localspec.options import RequestOptions
from localspec.sampling.processor import Constraint, LogitsProcessor

# A draft model's tokens that are less likely than this are not proposed.
MIN_DRAFT_PROB = 0.005
# The noise is a hash of a counter plus the token's id, so each position adds this much.
_PER_POSITION = 2**32

Logprobs = tuple[float, list[tuple[int, float]]]
"""A token's log-probability, and the likeliest tokens with theirs."""


class Sampler:
    """One request's sampler, which adds Gumbel noise to the filtered logits and takes the largest.

    The noise is a hash of the seed, the position and the token. So a seed gives the same text
    however the steps fall, and a proposer can see the noise that the target will get. Whether XTC
    acts is a hash of the seed and the position too.

    If the request asks for them, `logprobs` has an entry for each output token, from the model's
    own logits.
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
        self.logprobs: list[Logprobs] = []
        self._counter = int(self.random.integers(2**63))
        self._options, self._functions = options, functions()
        self._processor = LogitsProcessor(
            options, vocabulary_size, constraint, suppressed, history or TokenHistory()
        )
        self._row: Row | None = None
        # How far below the best logit min-p cuts.
        self._cutoff = -math.log(max(options["min_p"], 1e-9))
        matches = options["verify"] == "match"
        self._draft_temperature = options["temperature"] if matches else 0.0
        walks = matches and not options["xtc_probability"] and options["logprobs"] is None
        self._native_params = self._processor.native_params if walks else None
        self._draft_probs = DraftProbs()
        self._path: Any = (ctypes.c_int32 * MAX_OUTPUTS)()
        self._sampled: Any = (ctypes.c_int32 * MAX_OUTPUTS)()

    def draw(self, logits: Row) -> int:
        """Samples the next token. `accept` must follow."""
        ids, kept = self._filtered(logits)
        arrays = ids.astype(np.int32).tobytes(), kept.tobytes(), len(ids)
        return int(self._functions.draw(*arrays, self._counter, self._options["temperature"]))

    def accept(self, token: int) -> None:
        """Moves on past an output token. A rejected draft token never comes here."""
        self._counter += _PER_POSITION
        self._processor.accept(token)
        if self._options["logprobs"] is not None and self._row is not None:
            self.logprobs.append(_logprobs(np.asarray(self._row), token, self._options["logprobs"]))

    def walk_tree(
        self, logits: Outputs, tokens: Sequence[int], parents: Sequence[int]
    ) -> tuple[list[int], list[int]] | None:
        """Draws and accepts tokens down a tree in one native call, or gives None if it cannot.

        The result has the index of each node that was reached, and the token drawn there.
        """
        if not (params := self._native_params):
            return None
        first = logits[0]
        if isinstance(first, TopKLogits) and params.top_k + params.n_banned > first.k:
            return None
        tree = int32s(tokens), int32s(parents), len(tokens)
        sampling = ctypes.byref(params), self._counter
        count = self._functions.walk_tree(
            *sampling, *row_arguments(first, 0), *tree, self._path, self._sampled
        )
        self._counter += count * _PER_POSITION
        return (self._path[:count], self._sampled[:count]) if count else None

    def draft_probs(self, best: BestLogits, depth: int) -> tuple[dict[int, float], float]:
        """A draft model's likeliest tokens with their probabilities, and its entropy.

        They allow for the noise of the target's draw `depth` tokens ahead.
        """
        out, counter = self._draft_probs, self._counter + depth * _PER_POSITION
        noise = counter, self._draft_temperature, self._cutoff
        self._functions.draft_probs(ctypes.byref(best), *noise, MIN_DRAFT_PROB, ctypes.byref(out))
        return dict(zip(out.ids[: out.count], out.probs, strict=False)), out.entropy

    def distribution(self, logits: Row) -> dict[int, float]:
        """The probabilities that `draw` follows, given whether XTC acts here."""
        return self._softmax(*self._filtered(logits))

    def draft_distribution(self, best: BestLogits) -> dict[int, float]:
        """The distribution from which a draft token is drawn under the rejection rule."""
        ids, logits = np.array(best.ids[: best.count]), np.array(best.logits[: best.count])
        likely = logits >= logits[0] - self._cutoff
        return self._softmax(ids[likely], logits[likely])

    def pick(self, weights: dict[int, float]) -> int:
        """Draws a token independently of the noise, as the rejection rule needs."""
        bounds = np.cumsum(list(weights.values()))
        return list(weights)[int(bounds.searchsorted(self.random.random() * bounds[-1]))]

    def _filtered(self, logits: Row) -> tuple[Ids, Logits]:
        self._row = logits
        probability = self._options["xtc_probability"]
        # No token has this id, so the coin is independent of every token's noise.
        coin = self._functions.uniform(self._counter + _PER_POSITION - 1) if probability else 1
        return self._processor.apply(logits, coin < probability)

    def _softmax(self, ids: Ids, logits: Logits) -> dict[int, float]:
        if not (temperature := self._options["temperature"]):
            return {int(ids[logits.argmax()]): 1.0}
        # A penalty can make a logit overflow.
        finite = np.nan_to_num(logits).astype(np.float64)
        weights = np.exp((finite - finite.max()) / temperature)
        return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))


def _logprobs(row: Logits, token: int, alternatives: int) -> Logprobs:
    ids, best = top(row, alternatives + 1)
    total = float(best[0]) + math.log(np.nansum(np.exp(row - best[0]), dtype=np.float64))
    others = zip(ids[:alternatives].tolist(), best.tolist(), strict=False)
    return float(row[token]) - total, [(other, logit - total) for other, logit in others]
