"""Where the user types."""

from dataclasses import dataclass

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from localspec_tui.safe import safe


class Composer(TextArea):
    @dataclass
    class Submitted(Message):
        text: str

    class CompletionWanted(Message):
        pass

    def __init__(self) -> None:
        super().__init__(
            placeholder="Message, or / for commands", highlight_cursor_line=False, compact=True
        )
        # A blink is a redraw, and on a CPU every redraw is taken from the model.
        self.cursor_blink = False
        self.earlier: list[str] = []
        self._steps_back = 0
        self._unsent = ""

    def put(self, text: str) -> None:
        self.load_text(safe(text))
        self.move_cursor(self.document.end)

    def sent(self) -> None:
        self.earlier = [*(text for text in self.earlier if text != self.text), self.text]
        self._steps_back = 0
        self.clear()

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            self.post_message(self.Submitted(self.text))
        elif event.key in ("ctrl+j", "shift+enter", "newline"):
            self.insert("\n")
        elif event.key == "tab" and self.text.startswith("/"):
            self.post_message(self.CompletionWanted())
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif event.key == "down" and self._steps_back and self.cursor_at_last_line:
            self._recall(-1)
        else:
            return
        event.stop()
        event.prevent_default()

    async def _on_paste(self, event: events.Paste) -> None:
        # Terminals paste line ends as carriage returns. The base class's handler runs next.
        event.text = safe(event.text.replace("\r\n", "\n").replace("\r", "\n"))
        event.stop()

    def _recall(self, step: int) -> None:
        if self._steps_back + step > len(self.earlier):
            return
        if not self._steps_back:
            self._unsent = self.text
        self._steps_back += step
        self.put(self.earlier[-self._steps_back] if self._steps_back else self._unsent)
