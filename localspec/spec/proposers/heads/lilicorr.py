"""The LiliCorr head, which scores a lattice as DFlash2 does, but only for a whole block."""

from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.spec.proposers.heads.dflash2 import DFlash2State
from localspec.spec.tree import Path


class LiliCorrState(DFlash2State):
    def batch_size(self, path: Path) -> int:
        return self._context.block

    def store(self, path: Path, logits: Outputs, own: States) -> None:
        super().store(path, logits, own[: 1 + self.block_size()])
