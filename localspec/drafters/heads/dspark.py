"""DSpark. Its block is DFlash's, with each row steered by the guess before it, and self-rated."""

from localspec.backend.tap import States
from localspec.drafters.heads.dflash import DFlash
from localspec.drafters.neural import LEAST_BELIEF, Best
from localspec.drafters.tree import Path
from localspec.passes.context import Outputs


class DSpark(DFlash):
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
