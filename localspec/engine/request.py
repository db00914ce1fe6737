"""A request, with all of its state in the engine."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.backend.interface import KVSequence
from localspec.engine.outputs import OutputQueue
from localspec.options import RequestOptions
from localspec.sampling.sampler import Sampler
from localspec.spec.draft_tree import DraftTree


class Status(enum.Enum):
    WAITING = enum.auto()
    """It has no sequence in the KV cache, because it is new or has been preempted."""
    PREFILL = enum.auto()
    DECODE = enum.auto()
    """The KV cache holds all of its tokens but the last, which is the root of its next tree."""
    FINISHED = enum.auto()


@dataclass(eq=False)
class Request:
    """A prompt and its reply, in `token_ids`, which grows to at most `max_length` tokens.

    Only the engine's thread changes it. The prompt cache files it under `label`, and with None
    never writes it to disk. Later prompts are likely to differ after its `resume_points`.
    """

    token_ids: list[int]
    max_length: int
    options: RequestOptions
    sampler: Sampler
    outputs: OutputQueue
    prediction: Sequence[int] = ()
    label: str | None = None
    resume_points: Sequence[int] = ()

    status: Status = Status.WAITING
    kv: KVSequence | None = None
    spec: DraftTree | None = None
    """Its proposers and their tree, which start only once the first token is out."""
    num_prompt_tokens: int = field(init=False)

    # The scheduler's accounts.
    arrival: int = 0
    steps_run: float = 0.0
    steps_waited: int = 0
    num_preemptions: int = 0
    max_computed_tokens: int | None = None

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_computed_tokens(self) -> int:
        return len(self.kv.tokens) if self.kv else 0

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_remaining(self) -> int:
        """The most tokens that it may still generate."""
        return self.max_length - len(self.token_ids)

    @property
    def cache_salt(self) -> str | None:
        return self.options["cache_salt"]
