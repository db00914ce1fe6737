"""The n-gram proposers, which continue an earlier occurrence of the sequence's last few tokens."""

import math

from localspec.backend.interface import KVSequence
from localspec.backend.step.ngram import MAX_MATCH, NgramIndex
from localspec.spec.proposers.base import Proposer, ProposerInput, ProposerState
from localspec.spec.tree import Odds, Path

# Fitted on SmolLM2: the log-odds of a match of one token, and what is added by the logarithm of a
# match's length, by its share of the occurrences, and by the logarithm of their number.
_BASE, _BY_LENGTH, _BY_SHARE, _BY_COUNT = -2.6, 1.15, 1.7, 0.7
# A caller's prediction is made to be right, so its log-odds start this much higher.
_PREDICTED = 2.0


class NgramProposer(Proposer):
    """Looks in the sequence itself, which is known as prompt lookup."""

    name = kind = "lookup"

    def begin(self, request: ProposerInput, kv: KVSequence) -> ProposerState:
        return NgramState(self, request, request.token_ids, _BASE)


class PredictionProposer(Proposer):
    """Looks in a text that the caller expects the reply to resemble."""

    name, kind = "prediction", "lookup"

    def begin(self, request: ProposerInput, kv: KVSequence) -> ProposerState | None:
        if not request.prediction:
            return None
        # With the prompt's end in front of it, the prediction's start matches the reply's.
        prompt_end = request.token_ids[: request.num_prompt_tokens][-MAX_MATCH:]
        return NgramState(self, request, [*prompt_end, *request.prediction], _BASE + _PREDICTED)


class NgramState(ProposerState):
    """An index of `corpus`, which may grow from step to step."""

    def __init__(
        self, proposer: Proposer, request: ProposerInput, corpus: list[int], base: float
    ) -> None:
        super().__init__(proposer, request)
        self._corpus, self._base, self._index = corpus, base, NgramIndex()

    def sync(self) -> None:
        self._index.extend(self._corpus[self._index.length :])

    def draft(self, path: Path) -> Odds:
        suffix = [*self.request.token_ids[-MAX_MATCH:], *path]
        return {
            token: math.exp(self._base + _BY_SHARE * count / total)
            * length**_BY_LENGTH
            * count**_BY_COUNT
            for token, length, count, total in self._index.continuations(suffix)
        }
