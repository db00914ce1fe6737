"""The Gemma 4 assistant, which attends to the target's KV cache and keeps none of its own."""

from localspec.backend.context.head import HeadBatch
from localspec.spec.proposers.heads.eagle import EagleState
from localspec.spec.tree import Path


class Gemma4AssistantState(EagleState):
    """Each draft token takes a pass of one token, at the position of the sequence's last."""

    def batch_size(self, path: Path) -> int:
        return 1

    def prepare(self, path: Path) -> HeadBatch:
        token = path[-1] if path else self.request.token_ids[-1]
        state = self._own[path[:-1]] if path else self.head_state.states[-1]
        return HeadBatch(self.head_state, len(self._kv.tokens), [token], [state], 1)
