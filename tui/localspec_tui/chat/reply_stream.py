"""Carries a reply's events into its turn in the transcript, and into the history."""

import collections
import time
from typing import Any

import localspec
from localspec_tui import figures
from localspec_tui.chat.entries import Note, Turn
from localspec_tui.chat.history import History
from localspec_tui.chat.message import Call, Message
from localspec_tui.chat.model_host import FittedPrompt, ModelHost, PassageSearch, ReplyEvent

_SAVE_SECONDS = 0.4


class ReplyStream:
    """A reply under way. Events change its turn at once, and the screen draws that on a timer.

    `changed` says that there is something to draw. `written` counts characters by their source.
    """

    def __init__(self, turn: Turn, history: History | None) -> None:
        self.turn, self.changed = turn, False
        self.stats = localspec.Stats()
        self.fitted: FittedPrompt | None = None
        self.search: PassageSearch | None = None
        self.prefill: localspec.Prefill | None = None
        self.asleep: str | None = None
        self.speeds = collections.deque[float](maxlen=48)
        self.written = collections.Counter[str]()
        self._pieces: list[tuple[str, str]] = []
        self._notes: list[Note] = []
        self._history = history
        self._saved_at = 0.0
        self._unsaved = False
        turn.streaming = True

    async def read(
        self, host: ModelHost, chat: int | None, messages: list[Message], options: dict[str, Any]
    ) -> None:
        try:
            try:
                finish = await host.reply(chat, messages, options, self._take)
            except localspec.ServerError:  # The host loads the model again.
                finish = await host.reply(chat, self._to_go_on(messages), options, self._take)
            self._take(finish)
        except Exception as error:
            self._take(error)

    def abandon(self) -> None:
        """Ends the turn now, and keeps what has been written. The caller cancels `read`."""
        if self.turn.streaming:
            self._take(localspec.Finish("cancelled", self.stats))

    def save(self) -> None:
        """Writes the turn to the history, if it has ended or that was last done a while ago."""
        due = not self.turn.streaming or time.monotonic() - self._saved_at > _SAVE_SECONDS
        if self._history and self._unsaved and due:
            self._saved_at, self._unsaved = time.monotonic(), False
            self._history.update(self.turn.message)

    def take_notes(self) -> list[Note]:
        """What the user should be told since the turn was last drawn."""
        notes, self._notes, self.changed = self._notes, [], False
        return notes

    def _to_go_on(self, messages: list[Message]) -> list[Message]:
        """The prompt for the rest of the reply. A call cannot go on from its middle."""
        begun = self.turn.message
        begun.calls = []
        earlier = [message for message in messages if message is not begun]
        return [*earlier, begun] if begun.content or begun.reasoning else earlier

    def _take(self, event: ReplyEvent | Exception) -> None:
        self.changed = self._unsaved = True
        message = self.turn.message
        match event:
            case FittedPrompt(model):
                self.fitted, message.model, self.search = event, model, None
                message.notices = list(event.notices)
            case PassageSearch():
                self.search = event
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
                self._notes.append(Note(text))
            case localspec.Finish(reason, stats):
                self._end(reason if message.model else "unsent")
                message.usage = figures.usage(stats) if stats.tokens else ""
            case localspec.ContextError():
                self._end("error")
                self._notes.append(Note(f"{event} {_advice(event, message)}", error=True))
            case Exception():
                self._end("error")
                self._notes.append(Note(str(event) or repr(event), error=True))

    def _step(self, step: localspec.Step) -> None:
        self.stats, self.asleep, self.prefill = step.stats, step.asleep, None
        if step.stats.steps > 1 and step.seconds > 0:
            self.speeds.append(len(step.tokens) / step.seconds)
            self.turn.message.usage = figures.usage(step.stats)
        if step.rejected and self._pieces:
            # The rejected draft token stands before the token that the target chose in its place.
            self._pieces.insert(-1, (step.rejected[0].replace("\n", "↵"), "rejected"))
        self.turn.pieces += self._pieces
        self._pieces = []

    def _end(self, finish: str) -> None:
        self.turn.pieces += self._pieces
        self.turn.message.finish, self.turn.streaming = finish, False
        self.search = self.prefill = None


def _advice(error: localspec.ContextError, reply: Message) -> str:
    """Ctrl+R would start a reply anew that has some text already."""
    then = "Ctrl+R asks again" if reply.refused else "/continue goes on"
    how = "/context sets that, and" if "a larger context" in str(error) else "Then"
    as_file = " A long text can also go in an attached file, which is searched." * reply.refused
    return f"{how} {then}.{as_file}"
