"""The proposer that calls a user's `Drafter`."""

import itertools
import operator

from localspec.backend.interface import MAX_OUTPUTS, KVSequence
from localspec.errors import DecodeError
from localspec.spec.proposers.base import Proposer, ProposerInput, ProposerState
from localspec.spec.proposers.protocol import Drafter
from localspec.spec.tree import Odds, Path

_UNSTATED_CONFIDENCE = 0.7


class UserProposer(Proposer):
    kind = "custom"

    def __init__(self, drafter: Drafter, vocabulary_size: int) -> None:
        self.name = type(drafter).__name__
        self._drafter, self._vocabulary_size = drafter, vocabulary_size

    def begin(self, request: ProposerInput, kv: KVSequence) -> ProposerState:
        return UserState(self, request)

    def propose(self, tokens: list[int]) -> list[tuple[int, float]]:
        proposed = itertools.islice(self._drafter.propose(tuple(tokens), MAX_OUTPUTS), MAX_OUTPUTS)
        return [self._checked(each) for each in proposed]

    def _checked(self, given: int | tuple[int, float]) -> tuple[int, float]:
        try:
            token, confidence = given if isinstance(given, tuple) else (given, _UNSTATED_CONFIDENCE)
            if 0 <= operator.index(token) < self._vocabulary_size and 0 <= confidence <= 1:
                return int(token), min(max(confidence, 0.01), 0.99)
        except (TypeError, ValueError):
            pass
        raise DecodeError(
            f"{self.name} proposed {given!r}. A drafter must give ids below "
            f"{self._vocabulary_size}, alone or with a confidence from 0 to 1."
        )


class UserState(ProposerState):
    """The chain that the drafter has proposed for this step."""

    proposer: UserProposer

    def sync(self) -> None:
        self._chain = self.proposer.propose(self.request.token_ids)

    def draft(self, path: Path) -> Odds:
        on_chain = tuple(token for token, _ in self._chain[: len(path)]) == path
        following = self._chain[len(path) : len(path) + 1] if on_chain else []
        return {token: confidence / (1 - confidence) for token, confidence in following}
