"""The Gemma 4 assistant. It attends to the target's own cache, so it keeps none and is not fed."""

from localspec.backend.context.head import HeadBatch
from localspec.spec.proposers.heads.eagle import EagleState
from localspec.spec.tree import Path


class Gemma4AssistantState(EagleState):
    """Every guess is a row of its own, at the position of the text's last token."""

    def rows(self, path: Path) -> int:
        return 1

    def prepare(self, path: Path) -> HeadBatch:
        token = path[-1] if path else self._request.text[-1]
        state = self._own[path[:-1]] if path else self.head_state.states[-1]
        return HeadBatch(self.head_state, len(self._slot.tokens), [token], [state], 1)
