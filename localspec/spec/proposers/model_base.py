"""What draft models and heads have in common: passes that give logits."""

from collections.abc import Callable

import numpy as np

from localspec.backend.interface import Ids, Logits
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.sampling.logits import top
from localspec.sampling.request import Request
from localspec.spec.proposers.base import Proposer, ProposerState, VerifyResult
from localspec.spec.tree import Path

Best = tuple[Ids, Logits]
"""A row's largest logits, the best first."""

# So many logits of a row are weighed, and so many become guesses, if believed in this much.
CONSIDERED, GUESSES, LEAST_BELIEF = 12, 5, 0.005
# So many of the target's best tokens at each position join the shortlist.
_RUNNERS_UP = 16


class ModelProposerBase(Proposer):
    """In `hits` of its `tries` its first choice was the target's, whatever was then sampled."""

    def __init__(
        self, name: str, clock: Callable[[], float], draft_vocab: DraftVocab | None
    ) -> None:
        self.name, self.clock, self.draft_vocab = name, clock, draft_vocab
        self.followers: list[ProposerState] = []
        self.hits = self.tries = 0

    def enlist(self, follower: ProposerState, request: Request) -> ProposerState:
        if self.draft_vocab:
            if not self.followers:
                self.draft_vocab.reset()
            self.draft_vocab.add(request.text)
        self.followers.append(follower)
        return follower

    def count(self, outcome: VerifyResult, best_after: Callable[[Path], Best | None]) -> None:
        """Counts towards the pair's measured acceptance, and notes what the text may turn to."""
        if not best_after(()):
            # A search of each row would be a good part of what a sleeping drafter costs.
            if self.draft_vocab:
                self.draft_vocab.add(outcome.tokens)
            return
        for row, token in zip(outcome.kept, outcome.tokens, strict=True):
            liked = top(outcome.logits[row], _RUNNERS_UP if self.draft_vocab else 1)[0]
            if self.draft_vocab:
                self.draft_vocab.add(np.append(liked, token))
            if best := best_after(outcome.rows[row].path):
                self.hits += int(best[0][0]) in liked[:1].tolist()
                self.tries += 1
