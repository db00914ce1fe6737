"""What draft models and heads have in common: passes that give logits."""

from collections.abc import Callable

import numpy as np

from localspec.backend.interface import Ids, Logits
from localspec.backend.kernels.draft_vocab import Shortlist
from localspec.sampling.logits import top
from localspec.sampling.request import Request
from localspec.spec.proposers.base import Follower, Outcome, Source
from localspec.spec.tree import Path

Best = tuple[Ids, Logits]
"""A row's largest logits, the best first."""

# So many logits of a row are weighed, and so many become guesses, if believed in this much.
CONSIDERED, GUESSES, LEAST_BELIEF = 12, 5, 0.005
# So many of the target's best tokens at each position join the shortlist.
_RUNNERS_UP = 16


class Neural(Source):
    """In `hits` of its `tries` its first choice was the target's, whatever was then sampled."""

    def __init__(self, name: str, clock: Callable[[], float], shortlist: Shortlist | None) -> None:
        self.name, self.clock, self.shortlist = name, clock, shortlist
        self.followers: list[Follower] = []
        self.hits = self.tries = 0

    def enlist(self, follower: Follower, request: Request) -> Follower:
        if self.shortlist:
            if not self.followers:
                self.shortlist.reset()
            self.shortlist.add(request.text)
        self.followers.append(follower)
        return follower

    def count(self, outcome: Outcome, best_after: Callable[[Path], Best | None]) -> None:
        """Counts towards the pair's measured acceptance, and notes what the text may turn to."""
        if not best_after(()):
            # A search of each row would be a good part of what a sleeping drafter costs.
            if self.shortlist:
                self.shortlist.add(outcome.tokens)
            return
        for row, token in zip(outcome.kept, outcome.tokens, strict=True):
            liked = top(outcome.logits[row], _RUNNERS_UP if self.shortlist else 1)[0]
            if self.shortlist:
                self.shortlist.add(np.append(liked, token))
            if best := best_after(outcome.rows[row].path):
                self.hits += int(best[0][0]) in liked[:1].tolist()
                self.tries += 1
