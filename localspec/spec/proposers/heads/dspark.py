"""DSpark. Its block is DFlash's, with each row steered by the guess before it, and self-rated."""

from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.proposers.model_base import LEAST_BELIEF, Best
from localspec.spec.tree import Path


class DSparkState(DFlashState):
    def take(self, path: Path, logits: Outputs, own: States) -> None:
        super().take(path, logits, own)
        self._ratings: list[float] = own[int(not self._context.anchored) :, 0].tolist()

    def _confidences(self, path: Path, best: Best) -> list[float]:
        """The rating is of the largest logit, unless the draw's noise speaks for another token."""
        first, *others = beliefs = super()._confidences(path, best)
        rating = self._ratings[len(path)]
        if not (self._context.rates_itself and 0 <= rating <= 1 and first == max(beliefs)):
            return beliefs
        rating = max(rating, 2 * LEAST_BELIEF)
        scale = min(1.0, rating / first, (1 - rating) / max(sum(others), LEAST_BELIEF))
        return [rating, *(scale * belief for belief in others)]
