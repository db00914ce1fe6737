"""A request as drafters, the planner and the loop see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
    _wordy: "Request | None" = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)
        if min(self.text, default=0) < 0:
            words = [token for token in self.text if token >= 0]
            self._wordy = replace(self, text=words, limit=len(words) + self.remaining)

    def extend(self, tokens: Sequence[int]) -> None:
        self.text += tokens
        if self._wordy:
            self._wordy.text += tokens

    @property
    def without_images(self) -> "Request":
        """As drafters see it."""
        return self._wordy or self

    @property
    def remaining(self) -> int:
        return self.limit - len(self.text)
