"""The MTP and EAGLE-3 heads, which draft one token a pass from a token and the state before it.

In the sequence that hidden state is the target's. Along the draft it is the head's own, from the
pass before.
"""

from localspec.backend.context.head import HeadBatch
from localspec.backend.interface import Outputs, shared_length
from localspec.backend.kv.hidden_states import States
from localspec.backend.step.logits import BestLogits, best_logits
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import NUM_LOGITS
from localspec.spec.tree import Path

# On a GPU every pass has so many tokens, which keeps its shape.
_STATIC_SIZE = 8


class EagleState(HeadState):
    """The head's KV cache holds the sequence and then `_path`. `_tail` has its last states."""

    _path: Path

    def reaches(self, path: Path) -> bool:
        return not path or path[:-1] in self._own

    def batch_size(self, path: Path) -> int:
        return max(self._min_batch_size(), len(path) - shared_length(path, self._path))

    def prepare(self, path: Path) -> HeadBatch:
        head_state, count = (
            self.head_state,
            max(self.batch_size(path), self.num_uncomputed_tokens()),
        )
        if not path:
            self._tail = list(self._context.inputs(head_state.states[-count:]))
        states = [*self._tail, *(self._own[path[:depth]] for depth in range(len(path)))][-count:]
        tokens = [*self._kv.tokens[-count:], self.request.token_ids[-1], *path][-len(states) :]
        outputs = len(states) if self._context.head_spec.all_logits else 1
        return HeadBatch(
            head_state, head_state.end + len(path) - len(states), tokens, states, outputs
        )

    def store(self, path: Path, logits: Outputs, own: States) -> None:
        self.head_state.fed, self._path = self.head_state.end, path
        if (best := best_logits(logits[-1], NUM_LOGITS)).count:
            self._best[path], self._own[path] = best, own[-1]

    def best_after(self, path: Path) -> BestLogits | None:
        return self._best.get(path)

    def _clear(self) -> None:
        self._best: dict[Path, BestLogits] = {}
        self._own: dict[Path, States] = {}
        self._path = ()

    def _min_batch_size(self) -> int:
        return (
            min(_STATIC_SIZE, self._context.target.max_tree_size)
            if self._context.static_shapes
            else 1
        )
