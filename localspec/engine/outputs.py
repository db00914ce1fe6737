"""What a step gives for one request, and the queue that takes it to the request's reader."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.events import FinishReason, Notice
from localspec.interrupt import Interrupt

# A request runs so many steps ahead of its reader, which keeps the model busy between reads.
_STEPS_AHEAD = 4


@dataclass(slots=True)
class StepOutput:
    """One request's result from one step. A step that only prefills has no `token_ids`."""

    num_computed_tokens: int = 0
    token_ids: Sequence[int] = ()
    sources: Sequence[str] = ()
    """For each token, the kind of proposer that drafted it, or `target`."""
    num_drafted: int = 0
    rejected: Sequence[int] = ()
    """The draft tokens that stood where the last token does."""
    disabled_reason: str | None = None
    seconds: float = 0.0
    plain_seconds: float = 0.0
    """What the step would have taken without a draft."""
    draft_prompt_seconds: float = 0.0
    """The time, beside `seconds`, in which its draft models prefilled its prompt."""
    finish_reason: FinishReason | None = None
    error: BaseException | None = None


class OutputQueue:
    """Passes outputs from the engine's thread to a reader, and holds the request back if it lags.

    It takes no lock, so Ctrl+C in the reader cannot leave one held.
    """

    def __init__(self, reader: object) -> None:
        self.interrupt = Interrupt()
        self._items = deque[StepOutput | Notice]()
        self._callbacks: set[Callable[[], object]] = set()
        self._reader = weakref.ref(reader)

    @property
    def has_capacity(self) -> bool:
        return len(self._items) < _STEPS_AHEAD

    @property
    def aborted(self) -> bool:
        """Whether the reader has called `abort`, or no longer exists."""
        return self.interrupt.is_set() or self._reader() is None

    def put(self, item: StepOutput | Notice) -> None:
        self._items.append(item)
        self._notify()

    def get(self) -> StepOutput | Notice | None:
        """Gives the next item without waiting, or None."""
        return self._items.popleft() if self._items else None

    def abort(self) -> None:
        """Ends the request, even in the middle of a pass. Any thread may call this."""
        self.interrupt.set()
        self._notify()

    def call_on_change(self, callback: Callable[[], object]) -> None:
        """Has the callback called once, at the next `put` or `abort`."""
        self._callbacks.add(callback)

    def _notify(self) -> None:
        while self._callbacks:
            # Another thread may have taken the last callback, or its event loop may have closed.
            with contextlib.suppress(KeyError, RuntimeError):
                self._callbacks.pop()()
