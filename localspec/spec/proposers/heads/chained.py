"""An MTP head with several layers, of which the first drafts one token, the second the next."""

from localspec.backend.context.head import HeadBatch
from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.spec.proposers.heads.eagle import EagleState
from localspec.spec.tree import Path


class ChainedMTPState(EagleState):
    """Each layer has its own keys and values, so its pass runs all of the path that it extends."""

    def reaches(self, path: Path) -> bool:
        return len(path) < self._context.layers and super().reaches(path)

    def batch_size(self, path: Path) -> int:
        return 1 + len(path)

    def prepare(self, path: Path) -> HeadBatch:
        head_state = self.head_state
        states = [head_state.states[-1], *(self._own[path[:depth]] for depth in range(len(path)))]
        tokens = [self.request.token_ids[-1], *path]
        return HeadBatch(head_state, head_state.end - 1, tokens, states, 1, layer=len(path))

    def store(self, path: Path, logits: Outputs, own: States) -> None:
        super().store(path, logits, own)
        # Only one layer has seen the last state.
        self.head_state.fed = self.head_state.end - 1
