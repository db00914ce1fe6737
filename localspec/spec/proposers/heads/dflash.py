"""DFlash. One pass over the last token and a block of masks gives a guess for each of them."""

from localspec.backend.context.head import HeadBatch
from localspec.backend.interface import Outputs
from localspec.backend.kv.hidden_states import States
from localspec.sampling.logits import top
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import CONSIDERED, Best
from localspec.spec.tree import Path

# On a CPU a block has one of these lengths: the first whose end is this unlikely to be reached.
_LENGTHS, _UNLIKELY = (3, 5, 7, 11, 15), 0.15


class DFlashState(HeadState):
    """`_tops` has the best logits at each depth, which serve below any path of that depth."""

    def reaches(self, path: Path) -> bool:
        return not path

    def span(self) -> int:
        context, mode = self._context, self._request.options["speculation"]
        most = min(context.block - (not context.anchored), context.target.max_rows - 1)
        if isinstance(mode, int):
            return min(mode, most)
        rate = 1.0 if context.static_shapes else self._calibration.rate
        return min(next((n for n in _LENGTHS if rate**n < _UNLIKELY), most), most)

    def rows(self, path: Path) -> int:
        return self.span() + (not self._context.anchored)

    def prepare(self, path: Path) -> HeadBatch:
        tokens = [self._request.text[-1]] + [self._context.mask] * (self.rows(path) - 1)
        outputs = 0 if self._context.head_spec.lattice else len(tokens)
        return HeadBatch(self.head_state, self.head_state.end, tokens, (), outputs)

    def take(self, path: Path, logits: Outputs, own: States) -> None:
        for row in logits[int(not self._context.anchored) :]:
            if not len((best := top(row, CONSIDERED))[0]):
                break
            self._tops.append(best)
            self._line += (int(best[0][0]),)

    def _best(self, path: Path) -> Best | None:
        return self._tops[len(path)] if len(path) < len(self._tops) else None

    def _is_astray(self, path: Path) -> bool:
        return path != self._line[: len(path)]

    def _forget(self) -> None:
        self._tops: list[Best] = []
        self._line: Path = ()
