"""The DFlash head, whose pass over the last token and a block of masks drafts a token for each."""

from localspec.backend.context.head import HeadBatch
from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.backend.step.logits import BestLogits, best_logits
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import NUM_LOGITS
from localspec.spec.tree import Path

# On a CPU a block has one of these lengths: the first whose end is this unlikely to be reached, or
# too unlikely to be worth verifying.
_LENGTHS, _UNLIKELY = (3, 5, 7, 11, 15), 0.15


class DFlashState(HeadState):
    """Keeps the best logits at each depth, which serve after any path of that depth."""

    def reaches(self, path: Path) -> bool:
        return not path

    def block_size(self) -> int:
        context, mode = self._context, self.request.options["speculation"]
        most = min(context.block - self._num_unused(), context.target.max_tree_size - 1)
        if isinstance(mode, int):
            return min(mode, most)
        is_fixed = context.static_shapes or context.head_spec.reads_anchor
        rate = 1.0 if is_fixed else self._calibration.rate
        unlikely = max(_UNLIKELY, min(1.0, self.token_price))
        return min(next((n for n in _LENGTHS if rate**n < unlikely), most), most)

    def batch_size(self, path: Path) -> int:
        return self.block_size() + self._num_unused()

    def prepare(self, path: Path) -> HeadBatch:
        token = self.request.token_ids[-1]
        return self._context.block_batch(self.head_state, token, self.batch_size(path))

    def store(self, path: Path, logits: Outputs, own: States) -> None:
        for row in logits[self._num_unused() :]:
            if not (best := best_logits(row, NUM_LOGITS)).count:
                break
            self._best.append(best)
            self._own_path += (best.ids[0],)

    def best_after(self, path: Path) -> BestLogits | None:
        return self._best[len(path)] if len(path) < len(self._best) else None

    def is_off_path(self, path: Path) -> bool:
        return path != self._own_path[: len(path)]

    def _num_unused(self) -> int:
        """The outputs at the start of a block that draft nothing."""
        return 0 if self._context.anchored else 1

    def _clear(self) -> None:
        self._best: list[BestLogits] = []
        self._own_path: Path = ()
