"""MTP and EAGLE-3. A row is a token beside the state before it, and gives one guess a pass.

In the text that state is the target's, and along the guesses the head's own from the pass before.
"""

from localspec.backend.context.head import HeadBatch
from localspec.backend.interface import Outputs, shared_length
from localspec.backend.kv.hidden_states import States
from localspec.sampling.logits import top
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import CONSIDERED, Best
from localspec.spec.tree import Path

# On a GPU every pass has so many rows, which keeps its shape.
_STEADY_ROWS = 8


class EagleState(HeadState):
    """The head's cache holds the text and then `_path`. `_tail` has the text's last states."""

    _path: Path

    def reaches(self, path: Path) -> bool:
        return not path or path[:-1] in self._own

    def rows(self, path: Path) -> int:
        return max(self._least_rows(), len(path) - shared_length(path, self._path))

    def prepare(self, path: Path) -> HeadBatch:
        head_state, count = self.head_state, max(self.rows(path), self.lag())
        if not path:
            self._tail = list(self._context.encode(head_state.states[-count:]))
        states = [*self._tail, *(self._own[path[:depth]] for depth in range(len(path)))][-count:]
        tokens = [*self._slot.tokens[-count:], self._request.text[-1], *path][-len(states) :]
        outputs = len(states) if self._context.head_spec.all_logits else 1
        return HeadBatch(
            head_state, head_state.end + len(path) - len(states), tokens, states, outputs
        )

    def take(self, path: Path, logits: Outputs, own: States) -> None:
        self.head_state.fed, self._path = self.head_state.end, path
        if len((best := top(logits[-1], CONSIDERED))[0]):
            self._tops[path], self._own[path] = best, own[-1]

    def _best(self, path: Path) -> Best | None:
        return self._tops.get(path)

    def _forget(self) -> None:
        self._tops: dict[Path, Best] = {}
        self._own: dict[Path, States] = {}
        self._path = ()

    def _least_rows(self) -> int:
        return (
            min(_STEADY_ROWS, self._context.target.max_rows) if self._context.static_shapes else 1
        )
