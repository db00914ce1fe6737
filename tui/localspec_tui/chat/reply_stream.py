"""Carries a job's events into its turn, and into the history as they come."""

import collections
import time

import localspec
from localspec_tui import figures
from localspec_tui.chat.entries import Note, Turn
from localspec_tui.chat.history import History
from localspec_tui.chat.message import Call
from localspec_tui.chat.model_host import Job

_SAVE_SECONDS = 0.4


class ReplyStream:
    """`written` counts the answer's characters by their source."""

    def __init__(self, job: Job, turn: Turn, history: History | None) -> None:
        self.job, self.turn = job, turn
        self.stats = localspec.Stats()
        self.prefill: localspec.Prefill | None = None
        self.asleep: str | None = None
        self.speeds = collections.deque[float](maxlen=48)
        self.written = collections.Counter[str]()
        self._pieces: list[tuple[str, str]] = []
        self._history = history
        self._saved_at = 0.0
        self._unsaved = False
        turn.streaming = True

    @property
    def ended(self) -> bool:
        """Whether the last event has arrived and waits to be taken in."""
        events = self.job.events
        return bool(events) and isinstance(events[-1], localspec.Finish | Exception)

    def drain(self) -> list[Note]:
        """Takes in what has arrived, and gives what the user should be told."""
        notes = []
        while self.job.events and self.turn.streaming:
            self._unsaved, self.turn.message.model = True, self.job.model
            if note := self._take(self.job.events.popleft()):
                notes.append(note)
        due = not self.turn.streaming or time.monotonic() - self._saved_at > _SAVE_SECONDS
        if self._history and self._unsaved and due:
            self._saved_at, self._unsaved = time.monotonic(), False
            self._history.update(self.turn.message)
        return notes

    def abandon(self) -> list[Note]:
        """Ends the reply now, keeping what has been written."""
        self.job.cancel()
        self.job.events.append(localspec.Finish("cancelled", self.stats))
        return self.drain()

    def _take(self, event: localspec.Event | Exception) -> Note | None:
        message = self.turn.message
        match event:
            case localspec.Prefill():
                self.prefill = event
            case localspec.Text(text, source):
                message.content += text
                self._pieces.append((text, source))
                self.written[source] += len(text)
            case localspec.Reasoning(text):
                message.reasoning += text
            case localspec.ToolCallPiece(index, id, name, arguments):
                if index >= len(message.calls):
                    message.calls.append(Call(id, name))
                message.calls[-1].arguments += arguments
            case localspec.InvalidToolCall(index, id, name, arguments, reason):
                result = f"The call was not run, because {reason}. Correct it and call again."
                message.calls[index:] = [Call(id, name, arguments, "failed", result)]
            case localspec.Step():
                self._step(event)
            case localspec.Notice(text):
                return Note(text)
            case localspec.Finish(reason, stats):
                self._end(reason if message.model else "unsent")
                message.usage = figures.usage(stats) if stats.tokens else ""
            case localspec.ContextError():
                self._end("error")
                return Note(f"{event} /context sets that, and Ctrl+R asks again.", error=True)
            case Exception():
                self._end("error")
                return Note(str(event) or repr(event), error=True)
        return None

    def _step(self, step: localspec.Step) -> None:
        self.stats, self.asleep, self.prefill = step.stats, step.asleep, None
        if step.stats.steps > 1 and step.seconds > 0:
            self.speeds.append(len(step.tokens) / step.seconds)
            self.turn.message.usage = figures.usage(step.stats)
        if step.rejected and self._pieces:
            # The guess stands before the token that the target chose in its place.
            self._pieces.insert(-1, (step.rejected[0].replace("\n", "↵"), "rejected"))
        self.turn.pieces += self._pieces
        self._pieces = []

    def _end(self, finish: str) -> None:
        self.turn.pieces += self._pieces
        self.turn.message.finish, self.turn.streaming, self.prefill = finish, False, None
