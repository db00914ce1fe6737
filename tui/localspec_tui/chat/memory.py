"""The mark in the transcript that shows where the model's memory starts."""

from localspec_tui.chat.entries import MemoryMark, Turn
from localspec_tui.chat.message import Message
from localspec_tui.chat.widgets.transcript import Transcript


class MemoryMarker:
    """The owner of the mark. `left_out` counts the messages above it, which the prompt lacks."""

    def __init__(self, transcript: Transcript) -> None:
        self.left_out = 0
        self._transcript, self._mark = transcript, MemoryMark()
        self._last_dropped: Message | None = None

    def start_after(self, last_dropped: Message | None) -> None:
        if last_dropped is not self._last_dropped:
            self._last_dropped = last_dropped
            self.show()

    def show(self) -> None:
        """Puts the mark before the turn that follows the last dropped message."""
        self._transcript.take_out(self._mark)
        turns = [entry for entry in self._transcript.entries if isinstance(entry, Turn)]
        ends = (at + 1 for at, turn in enumerate(turns) if turn.message is self._last_dropped)
        self.left_out = next(ends, 0)
        if self.left_out:
            self._transcript.add(self._mark, before=next(iter(turns[self.left_out :]), None))
