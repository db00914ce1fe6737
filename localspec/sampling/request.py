"""A request as drafters, the planner and the loop see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.options import RequestOptions
from localspec.sampling.sampler import Sampler


@dataclass(eq=False)
class Request:
    """`text` starts as the prompt and grows to at most `limit` tokens.

    What is kept of it afterwards is filed under `label`. With None it never goes to disk.
    """

    text: list[int]
    limit: int
    options: RequestOptions
    sampler: Sampler
    prediction: Sequence[int] = ()
    label: str | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)

    @property
    def remaining(self) -> int:
        return self.limit - len(self.text)
