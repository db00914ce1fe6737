"""The Gemma 4 assistant. It attends to the target's own cache, so it keeps none and is not fed."""

from localspec.backend.context.head import HeadRows
from localspec.spec.proposers.heads.eagle import Chained
from localspec.spec.tree import Path


class Assistant(Chained):
    """Every guess is a row of its own, at the position of the text's last token."""

    def rows(self, path: Path) -> int:
        return 1

    def prepare(self, path: Path) -> HeadRows:
        token = path[-1] if path else self._request.text[-1]
        state = self._own[path[:-1]] if path else self.trail.states[-1]
        return HeadRows(self.trail, len(self._slot.tokens), [token], [state], 1)
