"""The items of the transcript, and how each is drawn."""

from dataclasses import dataclass, field

from rich.text import Text
from textual.strip import Strip

from localspec_tui.chat.history import Message
from localspec_tui.chat.look import Look
from localspec_tui.chat.markdown import MarkdownLines, to_lines
from localspec_tui.safe import safe

_FOLDED_PROMPT_LINES = 24
_ENDINGS = {
    "": "cut off",
    "cancelled": "stopped",
    "length": "reached the length limit",
    "error": "failed",
}


@dataclass(frozen=True)
class View:
    width: int
    look: Look
    sources: bool


@dataclass(eq=False)
class Note:
    """A line from the app, which is not part of the chat."""

    text: str
    error: bool = False

    def lines(self, view: View) -> list[Strip]:
        colour = view.look.error if self.error else view.look.muted
        return to_lines(Text(safe(self.text), style=f"italic {colour}"), view.width, view.look)


@dataclass(eq=False)
class Turn:
    """`pieces` has the text by source, for a reply that was written in this window."""

    message: Message
    version: str = ""
    streaming: bool = False
    unfolded: bool = False
    pieces: list[tuple[str, str]] = field(default_factory=list)
    _markdown: tuple[View, MarkdownLines] | None = None

    def lines(self, view: View) -> list[Strip]:
        look, message = view.look, self.message
        asked = message.role == "user"
        name = Text("You" if asked else "Assistant", f"bold {look.accent if asked else look.draft}")
        head = Text.assemble(name, (f"  {self.version}", look.muted))
        lines = to_lines(head, view.width, look)
        if asked:
            return lines + self._prompt(view)
        lines += self._reasoning(view) + self._answer(view)
        footer = " · ".join(filter(None, (_ENDINGS.get(message.finish), message.usage)))
        if footer and not self.streaming:
            lines += to_lines(Text(safe(footer), look.muted), view.width, look)
        return lines

    def _prompt(self, view: View) -> list[Strip]:
        typed = safe(self.message.content).split("\n")
        hidden = 0 if self.unfolded else len(typed) - _FOLDED_PROMPT_LINES
        text = Text("\n".join(typed))
        if hidden > 1:
            half = _FOLDED_PROMPT_LINES // 2
            fold = (f"\n▸ {hidden} more lines (Ctrl+T)\n", view.look.muted)
            text = Text.assemble("\n".join(typed[:half]), fold, "\n".join(typed[-half:]))
        return to_lines(text, view.width, view.look)

    def _reasoning(self, view: View) -> list[Strip]:
        reasoning = self.message.reasoning.strip()
        if not reasoning:
            return []
        state = "Thinking…" if self.streaming and not self.message.content else "Reasoning"
        label = f"{'▾' if self.unfolded else '▸'} {state} {len(reasoning.split())} words (Ctrl+T)"
        text = f"{label}\n{safe(reasoning)}\n" if self.unfolded else label
        return to_lines(Text(text, f"italic {view.look.muted}"), view.width, view.look)

    def _answer(self, view: View) -> list[Strip]:
        if view.sources and self.pieces:
            coloured = ((safe(text), view.look.of_source(source)) for text, source in self.pieces)
            return to_lines(Text.assemble(*coloured), view.width, view.look)
        if self._markdown is None or self._markdown[0] != view:
            self._markdown = view, MarkdownLines(view.width, view.look)
        return self._markdown[1].render(safe(self.message.content), finished=not self.streaming)


Entry = Note | Turn
