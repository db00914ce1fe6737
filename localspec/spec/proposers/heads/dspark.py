"""The DSpark head, which is DFlash with each draft token steered by the one before, and rated."""

from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.backend.step.logits import BestLogits
from localspec.sampling.sampler import MIN_DRAFT_PROB
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.tree import Path


class DSparkState(DFlashState):
    def store(self, path: Path, logits: Outputs, own: States) -> None:
        super().store(path, logits, own)
        self._ratings: list[float] = own[self._num_unused() :, 0].tolist()

    def _probs(self, path: Path, best: BestLogits) -> dict[int, float]:
        """The rating replaces the largest logit's probability, unless noise favours another."""
        probs, rating = super()._probs(path, best), self._ratings[len(path)]
        token, first = next(iter(probs.items()))
        if not (self._context.rates_itself and 0 <= rating <= 1 and token == best.ids[0]):
            return probs
        rating = max(rating, 2 * MIN_DRAFT_PROB)
        scale = min(1.0, rating / first, (1 - rating) / max(1 - first, MIN_DRAFT_PROB))
        scaled = {other: scale * prob for other, prob in probs.items()} | {token: rating}
        return {other: prob for other, prob in scaled.items() if prob > MIN_DRAFT_PROB}
