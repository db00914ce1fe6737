"""The box in which the user types."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.widgets import TextArea

from localspec_tui.chat import attachments, commands, completion, ollama_commands
from localspec_tui.chat.recall import Recall
from localspec_tui.chat.widgets.menu import Menu
from localspec_tui.safe import safe


class Composer(TextArea):
    """The message box. It calls `submit` at once and posts no message, as more keys may wait."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+b", "cursor_left", show=False),
        Binding("ctrl+f", "cursor_right", show=False),
    ]

    def __init__(self, submit: Callable[[str], None], arguments: completion.Arguments) -> None:
        placeholder = "Message, or / for commands"
        super().__init__(placeholder=placeholder, highlight_cursor_line=False, compact=True)
        # A blink is a redraw, and on a CPU every redraw is taken from the model.
        self.cursor_blink = False
        self.recall = Recall([])
        self.menu = Menu()
        self.mentioned: list[Path] = []
        self._submit, self._arguments = submit, functools.cache(arguments)
        self._completed_for = ""

    def put(self, text: str) -> None:
        self.load_text(safe(text))
        self.move_cursor(self.document.end)

    def sent(self, text: str | None = None) -> None:
        """Takes `text`, or else everything, from the start of the box. Up brings it back."""
        text = self.text if text is None else text
        self.recall.add(text)
        self.mentioned = []
        self.replace(self.text.removeprefix(text), (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    def recall_only(self, earlier: list[str]) -> None:
        """Forgets all other texts that Up or undo could bring back."""
        if (text := self.recall.keep_only(earlier, self.text)) != self.text:
            self.put(text)
        self.history.clear()

    def take(self, chosen: completion.Completion, run: bool) -> None:
        before = self._before_cursor[: chosen.start]
        start = before.count("\n"), len(before.rpartition("\n")[2])
        self.replace(
            safe(chosen.text), start, self.cursor_location, maintain_selection_offset=False
        )
        if run and chosen.runs:
            self._submit(self.text)

    def on_text_area_changed(self) -> None:
        self.mentioned = [] if commands.parse(self.text) else attachments.mentioned(self.text)
        self._update_menu()

    def on_text_area_selection_changed(self) -> None:
        self._update_menu()

    async def _on_key(self, event: events.Key) -> None:
        self._update_menu()
        if self._menu_key(event.key):
            pass
        elif event.key == "enter" and not ollama_commands.is_open_quote(self.text):
            self._submit(self.text)
        elif event.key == "ctrl+d" and not self.text:
            self.app.exit()
        elif event.key in ("enter", "ctrl+j", "shift+enter", "newline"):
            self.insert("\n")
        elif event.key == "up" and self._up_recalls:
            self._recall(1)
        elif event.key == "down" and self.recall.steps_back and self.cursor_at_last_line:
            self._recall(-1)
        else:
            return
        event.stop()
        event.prevent_default()
        # Lets a command begin before the next key, which may be waiting already.
        await asyncio.sleep(0)

    async def _on_paste(self, event: events.Paste) -> None:
        # Terminals paste line ends as carriage returns. The base class's handler runs next.
        event.text = safe(event.text.replace("\r\n", "\n").replace("\r", "\n"))
        if not (commands.parse(self.text) or self._before_cursor[-1:].strip()):
            event.text = attachments.as_mentions(event.text) or event.text
        event.stop()

    @property
    def _before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    @property
    def _up_recalls(self) -> bool:
        """Up passes a recalled prompt of many lines at once, until the cursor has moved in it."""
        is_passing = self.cursor_at_end_of_text and self.recall.is_unchanged(self.text)
        return is_passing or self.navigator.is_first_wrapped_line(self.cursor_location)

    def _menu_key(self, key: str) -> bool:
        menu = self.menu
        if not menu.completions:
            return False
        if key == "down":
            menu.action_cursor_down()
        elif key == "up":
            menu.action_cursor_up()
        elif key == "escape":
            menu.show([])
        elif key == "tab":
            self.take(menu.chosen or menu.completions[0], run=False)
        elif key == "enter" and menu.chosen:
            self.take(menu.chosen, run=True)
        else:
            return False
        return True

    def _update_menu(self) -> None:
        if (typed := self._before_cursor) == self._completed_for:
            return
        self._completed_for = typed
        if not (completions := completion.completions(typed, self._arguments)):
            completion.forget_files()
        if not typed.startswith("/"):
            self._arguments.cache_clear()
        # Enter sends an argument as it was typed, and a mention that is already a path.
        start = completions[0].start if completions else 0
        mention = typed[:start].endswith("@") and not attachments.is_path(typed[start:])
        self.menu.show(completions, choose_first=not start or mention)

    def _recall(self, step: int) -> None:
        if (text := self.recall.step(step, self.text)) is None:
            return
        self.put(text)
        self._completed_for = self._before_cursor
        self.menu.show([])
