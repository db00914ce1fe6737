"""The proposer that runs a draft head of any kind."""

from collections.abc import Callable, Sequence

from localspec.backend.context.head import HeadContext
from localspec.backend.interface import KVSequence
from localspec.backend.kv.sequence import LlamaSequence
from localspec.spec.proposers.base import DraftRequest, DraftTiming, ProposerInput, ProposerState
from localspec.spec.proposers.heads.assistant import Gemma4AssistantState
from localspec.spec.proposers.heads.calibration import Calibration
from localspec.spec.proposers.heads.chained import ChainedMTPState
from localspec.spec.proposers.heads.dflash import DFlashState
from localspec.spec.proposers.heads.dflash2 import DFlash2State
from localspec.spec.proposers.heads.dspark import DSparkState
from localspec.spec.proposers.heads.eagle import EagleState
from localspec.spec.proposers.heads.lilicorr import LiliCorrState
from localspec.spec.proposers.heads.state import HeadState
from localspec.spec.proposers.model_base import ModelProposerBase

_STATES: dict[str, type[HeadState]] = {
    "mtp": EagleState,
    "assistant": Gemma4AssistantState,
    "dflash": DFlashState,
    "dflash2": DFlash2State,
    "dspark": DSparkState,
    "lilicorr": LiliCorrState,
    "eagle3": EagleState,
}


class HeadProposer(ModelProposerBase):
    kind = "head"

    def __init__(self, name: str, context: HeadContext, clock: Callable[[], float]) -> None:
        super().__init__(name, clock, context.draft_vocab)
        self.context, self._calibration = context, Calibration()

    def begin(self, request: ProposerInput, kv: KVSequence) -> ProposerState:
        assert isinstance(kv, LlamaSequence)
        context = self.context
        state = ChainedMTPState if context.layers > 1 else _STATES[context.kind]
        return state(self, request, context, self._calibration, kv, context.head_states[kv.seq_id])

    def run(self, requests: Sequence[DraftRequest], others_wait: bool) -> DraftTiming:
        paths = {state: path for state, path in requests if isinstance(state, HeadState)}
        for state in paths:
            state.prefill()
        began = self.clock()
        if not self.context.head_spec.paired or self.context.layers > 1:
            self.context.feed([state.head_state for state in paths])
        parts = {state: state.prepare(paths[state]) for state in paths if state.head_state.states}
        for state, results in zip(parts, self.context.run(list(parts.values())), strict=True):
            state.store(paths[state], *results)
        num_cached = sum(part.start for part in parts.values())
        return DraftTiming(sum(map(len, parts.values())), num_cached, self.clock() - began)
