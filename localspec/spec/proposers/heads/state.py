"""What all kinds of head do for one request. The text itself is in the slot's trail."""

from abc import abstractmethod

from localspec.backend.context.head import HeadBatch, HeadContext
from localspec.backend.interface import Outputs
from localspec.backend.kv.head_state import RECENT
from localspec.backend.kv.hidden_states import States
from localspec.backend.kv.sequence import LlamaSequence
from localspec.sampling.request import Request
from localspec.spec.proposers.base import ProposerState, VerifyResult
from localspec.spec.proposers.heads.calibration import Belief, Calibration, classed
from localspec.spec.proposers.model_base import GUESSES, LEAST_BELIEF, Best, ModelProposerBase
from localspec.spec.tree import Odds, Path


class HeadState(ProposerState):
    def __init__(
        self,
        source: ModelProposerBase,
        context: HeadContext,
        calibration: Calibration,
        request: Request,
        slot: LlamaSequence,
    ) -> None:
        self._source, self._context, self._calibration = source, context, calibration
        self._request, self._slot, self.head_state = (
            request,
            slot,
            context.head_states[slot.sequence],
        )
        self._beliefs: dict[Path, list[Belief]] = {}
        self._forget()

    @abstractmethod
    def prepare(self, path: Path) -> HeadBatch:
        """The rows of a pass that gives the guesses after `path`."""

    @abstractmethod
    def take(self, path: Path, logits: Outputs, own: States) -> None:
        """What that pass gave."""

    @abstractmethod
    def _best(self, path: Path) -> Best | None:
        """The best logits after the text and `path`, if they are at hand."""

    @abstractmethod
    def _forget(self) -> None:
        """Drops the last step's guesses."""

    def advance(self) -> str | None:
        self._beliefs.clear()
        self._forget()
        if self._request.remaining and self.head_state.covers(len(self._slot.tokens)):
            return None
        return f"{self._source.name} has no state of the target to draft from"

    def lag(self) -> int:
        return self.head_state.end - self.head_state.fed

    def catch_up(self) -> None:
        """A long lag is read in passes of its own."""
        if (lag := self.lag()) > RECENT:
            request, began = self._request, self._source.clock()
            of_prompt = max(0, lag - (len(request.text) - request.prompt_length))
            self._context.feed([self.head_state])
            self.reading_seconds += of_prompt / lag * (self._source.clock() - began)

    def guess(self, path: Path) -> Odds | None:
        if not (best := self._best(path)):
            return None
        ranked = sorted(zip(self._confidences(path, best), best[0].tolist(), strict=True))
        likely = [each for each in ranked[: -GUESSES - 1 : -1] if each[0] > LEAST_BELIEF]
        beliefs = self._beliefs[path] = classed(likely, len(path), self._is_astray(path))
        return self._calibration.odds(beliefs)

    def proposal(self, path: Path) -> dict[int, float] | None:
        best = self._best(path)
        return best and self._request.sampler.proposal(*best)

    def learn(self, outcome: VerifyResult) -> None:
        self._source.count(
            outcome, lambda path: None if self._is_astray(path) else self._best(path)
        )
        for row, token in zip(outcome.kept, outcome.tokens, strict=True):
            if beliefs := self._beliefs.get(outcome.rows[row].path):
                self._calibration.learn(beliefs, token)

    def close(self) -> None:
        self._source.followers.remove(self)

    def _confidences(self, path: Path, best: Best) -> list[float]:
        return self._request.sampler.draft_probs(*best, len(path))

    def _is_astray(self, path: Path) -> bool:
        """Whether the guesses after `path` were made for other tokens than it has."""
        return False
