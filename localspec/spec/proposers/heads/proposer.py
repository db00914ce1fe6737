"""A head as its model keeps it."""

from collections.abc import Callable, Sequence

from localspec.backend.context.head import HeadContext
from localspec.backend.interface import Slot
from localspec.backend.kv.sequence import LlamaSlot
from localspec.sampling.request import Request
from localspec.spec.proposers.base import Ask, Follower, Work
from localspec.spec.proposers.heads.assistant import Assistant
from localspec.spec.proposers.heads.calibration import Calibration
from localspec.spec.proposers.heads.dflash import DFlash
from localspec.spec.proposers.heads.dflash2 import DFlash2
from localspec.spec.proposers.heads.dspark import DSpark
from localspec.spec.proposers.heads.eagle import Chained
from localspec.spec.proposers.heads.state import HeadFollower
from localspec.spec.proposers.model_base import Neural

_FOLLOWERS: dict[str, type[HeadFollower]] = {
    "mtp": Chained,
    "assistant": Assistant,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
    "eagle3": Chained,
}


class Head(Neural):
    kind = "head"

    def __init__(self, name: str, context: HeadContext, clock: Callable[[], float]) -> None:
        super().__init__(name, clock, context.shortlist)
        self.context, self._calibration = context, Calibration()

    def follow(self, request: Request, slot: Slot) -> Follower:
        assert isinstance(slot, LlamaSlot)
        follower = _FOLLOWERS[self.context.kind]
        return self.enlist(follower(self, self.context, self._calibration, request, slot), request)

    def run(self, asks: Sequence[Ask], briefly: bool) -> Work:
        paths = {ask.follower: ask.path for ask in asks if isinstance(ask.follower, HeadFollower)}
        for follower in paths:
            follower.catch_up()
        began = self.clock()
        if not self.context.wiring.paired:
            self.context.feed([follower.trail for follower in paths])
        parts = {f: f.prepare(path) for f, path in paths.items() if f.trail.states}
        for follower, results in zip(parts, self.context.run(list(parts.values())), strict=True):
            follower.take(paths[follower], *results)
        held = sum(part.start for part in parts.values())
        return Work(sum(map(len, parts.values())), held, self.clock() - began)
