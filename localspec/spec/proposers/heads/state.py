"""The base class of a draft head's state for one request."""

from abc import abstractmethod

from localspec.backend.context.head import HeadBatch, HeadContext
from localspec.backend.interface import KVSequence, Outputs
from localspec.backend.kv.head_state import RECENT, HeadKVState
from localspec.backend.kv.hidden_states import States
from localspec.backend.step.logits import BestLogits
from localspec.spec.proposers.base import ProposerInput, VerifyResult
from localspec.spec.proposers.heads.calibration import Calibration, Confidence, classify
from localspec.spec.proposers.model_base import ModelProposerBase, ModelState
from localspec.spec.tree import Odds, Path


class HeadState(ModelState):
    """What a head has drafted in this step. Its KV cache, `head_state`, outlasts the request."""

    def __init__(
        self,
        proposer: ModelProposerBase,
        request: ProposerInput,
        context: HeadContext,
        calibration: Calibration,
        kv: KVSequence,
        head_state: HeadKVState,
    ) -> None:
        super().__init__(proposer, request)
        self._context, self._calibration = context, calibration
        self._kv, self.head_state = kv, head_state
        self._confidences: dict[Path, list[Confidence]] = {}
        self._clear()

    @abstractmethod
    def prepare(self, path: Path) -> HeadBatch:
        """The batch of a pass that drafts after `path`."""

    @abstractmethod
    def store(self, path: Path, logits: Outputs, own: States) -> None:
        """Keeps the logits of that pass, and the head's own hidden states."""

    @abstractmethod
    def _clear(self) -> None:
        """Drops what it drafted in the last step."""

    def sync(self) -> str | None:
        self._confidences.clear()
        self._clear()
        if self.request.num_remaining and self.head_state.covers(len(self._kv.tokens)):
            return None
        return f"{self.proposer.name} has no state of the target to draft from"

    def num_uncomputed_tokens(self) -> int:
        return self.head_state.end - self.head_state.fed

    def prefill(self) -> None:
        """Runs the pending hidden states in passes of their own, if there are many."""
        if (count := self.num_uncomputed_tokens()) > RECENT:
            request, began = self.request, self.proposer.clock()
            of_prompt = max(0, count - (len(request.token_ids) - request.num_prompt_tokens))
            self._context.feed([self.head_state])
            self.prefill_seconds += of_prompt / count * (self.proposer.clock() - began)

    def draft(self, path: Path) -> Odds | None:
        if not (best := self.best_after(path)):
            return None
        confidences = classify(self._probs(path, best), len(path), self.is_off_path(path))
        self._confidences[path] = confidences
        return self._calibration.odds(confidences)

    def accept(self, result: VerifyResult) -> None:
        super().accept(result)
        for index, token in zip(result.path, result.tokens, strict=True):
            if confidences := self._confidences.get(result.nodes[index].path):
                self._calibration.learn(confidences, token)

    def _probs(self, path: Path, best: BestLogits) -> dict[int, float]:
        return self.request.sampler.draft_probs(best, len(path))[0]
