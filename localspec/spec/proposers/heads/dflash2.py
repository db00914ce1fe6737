"""The DFlash2 head, whose block scores a few candidates after each of those one position before."""

import numpy as np

from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.backend.step.logits import BestLogits, best_logits
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.proposers.model_base import NUM_LOGITS
from localspec.spec.tree import Path


class DFlash2State(DFlashState):
    """Keeps a lattice, where a row has k ids, and then k scores for each id of the row before."""

    def store(self, path: Path, logits: Outputs, own: States) -> None:
        k = self._context.candidates
        self._scores = own[1:, k : k + k * k].reshape(-1, k, k)
        self._listed: list[list[int]] = own[1:, :k].astype(np.intp).tolist()

    def best_after(self, path: Path) -> BestLogits | None:
        depth = len(path)
        if depth >= len(self._listed) or (path and path[-1] not in self._listed[depth - 1]):
            return None
        before = self._listed[depth - 1].index(path[-1]) if path else 0
        best = best_logits(self._scores[depth, before], NUM_LOGITS)
        best.ids[: best.count] = [self._listed[depth][rank] for rank in best.ids[: best.count]]
        return best if best.count else None

    def is_off_path(self, path: Path) -> bool:
        return False

    def _clear(self) -> None:
        self._listed = []
