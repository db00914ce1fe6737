"""A head as its model keeps it."""

from collections.abc import Callable, Sequence

from localspec.backend.context.head import HeadContext
from localspec.backend.interface import KVSequence
from localspec.backend.kv.sequence import LlamaSequence
from localspec.sampling.request import Request
from localspec.spec.proposers.base import DraftRequest, DraftTiming, ProposerState
from localspec.spec.proposers.heads.assistant import Gemma4AssistantState
from localspec.spec.proposers.heads.calibration import Calibration
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.proposers.heads.dflash2 import DFlash2State
from localspec.spec.proposers.heads.dspark import DSparkState
from localspec.spec.proposers.heads.eagle import EagleState
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import ModelProposerBase

_FOLLOWERS: dict[str, type[HeadState]] = {
    "mtp": EagleState,
    "assistant": Gemma4AssistantState,
    "dflash": DFlashState,
    "dflash2": DFlash2State,
    "dspark": DSparkState,
    "eagle3": EagleState,
}


class HeadProposer(ModelProposerBase):
    kind = "head"

    def __init__(self, name: str, context: HeadContext, clock: Callable[[], float]) -> None:
        super().__init__(name, clock, context.draft_vocab)
        self.context, self._calibration = context, Calibration()

    def follow(self, request: Request, slot: KVSequence) -> ProposerState:
        assert isinstance(slot, LlamaSequence)
        follower = _FOLLOWERS[self.context.kind]
        return self.enlist(follower(self, self.context, self._calibration, request, slot), request)

    def run(self, asks: Sequence[DraftRequest], briefly: bool) -> DraftTiming:
        paths = {ask.follower: ask.path for ask in asks if isinstance(ask.follower, HeadState)}
        for follower in paths:
            follower.catch_up()
        began = self.clock()
        if not self.context.head_spec.paired:
            self.context.feed([follower.head_state for follower in paths])
        parts = {f: f.prepare(path) for f, path in paths.items() if f.head_state.states}
        for follower, results in zip(parts, self.context.run(list(parts.values())), strict=True):
            follower.take(paths[follower], *results)
        held = sum(part.start for part in parts.values())
        return DraftTiming(sum(map(len, parts.values())), held, self.clock() - began)
