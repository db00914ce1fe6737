"""DFlash2. Its block gives a few candidates a row, each scored after each of the row before."""

import numpy as np

from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.sampling.logits import top
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.proposers.model_base import CONSIDERED, Best
from localspec.spec.tree import Path


class DFlash2State(DFlashState):
    """A row of the lattice holds k ids, and then k scores for each candidate of the row before."""

    def take(self, path: Path, logits: Outputs, own: States) -> None:
        k = self._context.candidates
        self._ids = own[1:, :k].astype(np.intp)
        self._scores = own[1:, k : k + k * k].reshape(-1, k, k)
        self._listed: list[list[int]] = self._ids.tolist()

    def _best(self, path: Path) -> Best | None:
        depth = len(path)
        if depth >= len(self._listed) or (path and path[-1] not in self._listed[depth - 1]):
            return None
        before = self._listed[depth - 1].index(path[-1]) if path else 0
        ranks, scores = top(self._scores[depth, before], CONSIDERED)
        return (self._ids[depth, ranks], scores) if len(ranks) else None

    def _is_astray(self, path: Path) -> bool:
        return False

    def _forget(self) -> None:
        self._listed = []
