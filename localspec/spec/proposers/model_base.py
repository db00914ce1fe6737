"""The base classes of draft models and draft heads, whose forward passes give logits."""

from abc import abstractmethod
from collections.abc import Callable

from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.step.logits import BestLogits, best_logits
from localspec.spec.proposers.base import Proposer, ProposerInput, ProposerState, VerifyResult
from localspec.spec.tree import Path

# So many of a row's largest logits enter the softmax from which draft tokens are taken.
NUM_LOGITS = 12
# So many of the target's best tokens at each position join the draft vocabulary.
_RUNNERS_UP = 16


class ModelProposerBase(Proposer):
    """A proposer with logits. In `hits` of its `tries`, its best token was the target's best."""

    def __init__(
        self, name: str, clock: Callable[[], float], draft_vocab: DraftVocab | None
    ) -> None:
        self.name, self.clock, self.draft_vocab = name, clock, draft_vocab
        self.states: list[ProposerState] = []
        self.hits = self.tries = 0


class ModelState(ProposerState):
    proposer: ModelProposerBase

    def __init__(self, proposer: ModelProposerBase, request: ProposerInput) -> None:
        super().__init__(proposer, request)
        if proposer.draft_vocab:
            if not proposer.states:
                proposer.draft_vocab.reset()
            proposer.draft_vocab.add(request.token_ids)
        proposer.states.append(self)

    @abstractmethod
    def best_after(self, path: Path) -> BestLogits | None:
        """The best logits after the sequence and `path`, if a pass has given them."""

    def is_off_path(self, path: Path) -> bool:
        """Whether the logits after `path` were computed for other tokens than it has."""
        return False

    def distribution(self, path: Path) -> dict[int, float] | None:
        best = self.best_after(path)
        return self.request.sampler.draft_distribution(best) if best else None

    def accept(self, result: VerifyResult) -> None:
        """Counts towards the pair's measured acceptance, and widens the draft vocabulary."""
        proposer, vocab, likely = self.proposer, self.proposer.draft_vocab, list(result.tokens)
        # A scan of each row would be a good part of what a disabled proposer costs.
        for index in result.path if self.best_after(()) else ():
            path = result.nodes[index].path
            targets = best_logits(result.logits[index], _RUNNERS_UP if vocab else 1)
            likely += targets.ids[: targets.count]
            if not self.is_off_path(path) and (best := self.best_after(path)):
                proposer.hits += best.ids[0] == targets.ids[0]
                proposer.tries += 1
        if vocab:
            vocab.add(likely)

    def close(self) -> None:
        self.proposer.states.remove(self)
