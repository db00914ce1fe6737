"""The base classes of all proposers. Their defaults suit a proposer that needs no forward pass."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from localspec.backend.interface import KVSequence, Outputs
from localspec.options import RequestOptions
from localspec.sampling.sampler import Sampler
from localspec.spec.cost_curve import CostCurve
from localspec.spec.shapes import ShapeBucket
from localspec.spec.stats import ProposerStats
from localspec.spec.tree import Node, Odds, Path


@dataclass(eq=False)
class ProposerInput:
    """A request as its proposers see it, which is without its images.

    `token_ids` grows by the accepted tokens after each step, and `num_remaining` shrinks.
    """

    token_ids: list[int]
    num_prompt_tokens: int
    num_remaining: int
    options: RequestOptions
    sampler: Sampler
    prediction: Sequence[int] = ()
    label: str | None = None
    resume_points: Sequence[int] = ()


class VerifyResult(NamedTuple):
    """A tree that the target has verified. It sampled `tokens[i]` at the node `nodes[path[i]]`."""

    nodes: Sequence[Node]
    logits: Outputs
    path: list[int]
    tokens: list[int]


class DraftRequest(NamedTuple):
    """A request for the draft tokens that follow a path, and each of its prefixes."""

    state: "ProposerState"
    path: Path


class DraftTiming(NamedTuple):
    """The time of a proposer's pass over `num_tokens`, leaving out any long prefill before it."""

    num_tokens: int = 0
    num_cached_tokens: int = 0
    seconds: float = 0.0


class Proposer(ABC):
    """A source of draft tokens, which lasts for as long as its model is loaded."""

    name: str
    kind: str
    """What `Text.source` calls its draft tokens."""
    curve: CostCurve | None = None
    """What its forward passes cost. It is None exactly if the proposer runs no passes."""
    shape: ShapeBucket | None = None
    """The size of its batches, where that must stay the same."""

    @functools.cached_property
    def stats(self) -> ProposerStats:
        return ProposerStats(runs_passes=self.curve is not None)

    @abstractmethod
    def begin(self, request: ProposerInput, kv: KVSequence) -> "ProposerState | None":
        """Makes the state for a request that the target holds in `kv`, or declines with None."""

    def run(self, requests: Sequence[DraftRequest], others_wait: bool) -> DraftTiming:
        """Runs one pass for several requests. If `others_wait`, a long prefill takes many steps."""
        return DraftTiming()


class ProposerState(ABC):
    """A proposer's state for one request. Each step calls `sync`, `draft` and then `accept`."""

    def __init__(self, proposer: Proposer, request: ProposerInput) -> None:
        self.proposer, self.request = proposer, request
        # Why it drafts nothing in this step, and the time that it has spent on the prompt in it.
        self.disabled_reason: str | None = None
        self.prefill_seconds = 0.0
        # To catch up with the sequence, it may prefill only so many of the last tokens.
        self.window = len(request.token_ids)
        # A draft token that is less likely than this does not pay for its place in this step.
        self.token_price = 0.0

    def sync(self) -> str | None:
        """Catches up with the sequence as far as that is free, or says why it cannot draft now."""
        return None

    @abstractmethod
    def draft(self, path: Path) -> Odds | None:
        """The tokens that may follow the sequence and then `path`, with the best first.

        It gives an empty dict if it expects none, and None if it needs a forward pass to tell.
        """

    def accept(self, result: VerifyResult) -> None:
        """Learns from a verified tree, before its tokens join the sequence."""
        return None

    def close(self) -> None:
        """Frees what it holds, once the request has finished or been preempted."""
        return None

    # The rest is for proposers that run forward passes.

    def num_uncomputed_tokens(self) -> int:
        """The tokens of the sequence that its next pass has to prefill first."""
        return 0

    def batch_size(self, path: Path) -> int:
        """The tokens in a pass down `path`, counting all the uncomputed ones as one."""
        return 0

    def reaches(self, path: Path) -> bool:
        """Whether one pass can draft after `path`, and at the nodes on the way."""
        return True

    def block_size(self) -> int:
        """The number of consecutive tokens that one pass drafts."""
        return 1

    def distribution(self, path: Path) -> dict[int, float] | None:
        """The distribution to draw a draft token from under the rejection rule, if it has one."""
        return None
