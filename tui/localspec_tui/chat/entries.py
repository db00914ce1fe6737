"""The items of the transcript, and how each is drawn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Protocol

from rich.text import Text
from textual.strip import Strip

from localspec_tui.chat.lines import BLANK, GrowingText, one_line, wrap
from localspec_tui.chat.message import Call, Message
from localspec_tui.chat.palette import Palette
from localspec_tui.safe import safe

if TYPE_CHECKING:
    from localspec_tui.chat.markdown.streaming import StreamingMarkdown

ASKING = "❯"  # noqa: RUF001
_FOLDED_PROMPT_LINES = 12
_FOLDED_PROMPT_CHARACTERS = 2000
_FOLDED_FAILURE_LINES = 2
_ENDINGS = {
    "": "cut off",
    "cancelled": "stopped",
    "length": "reached the length limit",
    "error": "failed",
}
_STATES = {"": "not run", "running": "running…", "done": ""}
_FIRST_STEPS = (
    ("Enter", "sends what you type below"),
    ("/", "lists the commands"),
    ("@", "attaches a file, a folder or an image"),
    ("F2", "shows speculation at work"),
    ("F4", "switches or downloads models"),
)


@dataclass(frozen=True)
class View:
    width: int
    look: Palette
    sources: bool


@dataclass(frozen=True)
class Run:
    """Lines that belong together. `mark` stands in the margin beside the first.

    A click on one that `folds` opens or closes its entry.
    """

    lines: Sequence[Strip]
    mark: tuple[str, str] = ("", "")
    background: str = ""
    folds: bool = False


GAP = Run([BLANK])


class Entry(Protocol):
    def runs(self, view: View) -> list[Run]: ...


@dataclass(eq=False)
class Note:
    """A line from the app, which is not part of the chat."""

    text: str
    error: bool = False

    def runs(self, view: View) -> list[Run]:
        colour = view.look.error if self.error else view.look.muted
        mark = ("!" if self.error else "·", f"bold {colour}")
        return [Run(wrap(Text(safe(self.text), colour), view.width), mark)]


class MemoryMark:
    """The line above which the messages are left out of the model's prompt."""

    def runs(self, view: View) -> list[Run]:
        look = view.look
        text = Text("The model's memory starts here ", f"bold {look.lookup}")
        text.append("· its context has no room for the above ", f"not bold {look.muted}")
        text.append("─" * (view.width - text.cell_len), f"not bold {look.muted}")
        return [Run(wrap(text, view.width), ("↓", f"bold {look.lookup}"))]


class Welcome:
    def runs(self, view: View) -> list[Run]:
        look = view.look
        text = Text.assemble(
            ("localspec\n", f"bold {look.accent}"),
            "Ask anything. The model runs on this machine, and your chats stay on it.\n",
        )
        for key, does in _FIRST_STEPS:
            text.append(f"\n{key:<7}", "bold").append(does, look.muted)
        return [GAP, Run(wrap(text, view.width), ("»", f"bold {look.accent}"))]


@dataclass(eq=False)
class _Drawing:
    """What has been drawn of a reply, so that a frame only adds to it."""

    view: View
    answer: "StreamingMarkdown"
    reasoning: GrowingText
    coloured: GrowingText


@dataclass(eq=False)
class Turn:
    """`pieces` has the text by source, for a reply that was written in this window.

    `after` is the model of the reply before it. Only the `latest` reply shows its figures.
    """

    message: Message
    version: str = ""
    after: str = ""
    latest: bool = True
    streaming: bool = False
    unfolded: bool = False
    pieces: list[tuple[str, str]] = field(default_factory=list)
    _drawing: _Drawing | None = None
    _words: tuple[int, int] = (0, 0)

    def runs(self, view: View) -> list[Run]:
        if self.message.role == "user":
            return self._question(view) + self._footer(view)
        if self._drawing is None or self._drawing.view != view:
            from localspec_tui.chat.markdown.streaming import StreamingMarkdown

            answer = StreamingMarkdown(view.width, view.look)
            self._drawing = _Drawing(view, answer, GrowingText(view.width), GrowingText(view.width))
        calls = [run for call in self.message.calls for run in self._call(call, view)]
        parts = [
            self._handover(view),
            self._reasoning(self._drawing),
            self._answer(self._drawing),
            calls,
            self._footer(view),
        ]
        return [run for part in parts if part for run in (GAP, *part)][1:]

    def _question(self, view: View) -> list[Run]:
        look, typed = view.look, self.message.content
        head = "\n".join(typed[:_FOLDED_PROMPT_CHARACTERS].split("\n")[:_FOLDED_PROMPT_LINES])
        long = len(typed) - len(head) > view.width
        lines = wrap(Text(safe(head if long and not self.unfolded else typed)), view.width)
        lines = lines if typed else []
        for each in self.message.attachments:
            chip = Text.assemble(f"+ {safe(each.name)} ", (f"· {each.summary}", look.muted))
            lines.append(one_line(chip, view.width))
            for notice in each.notices:
                lines += wrap(Text(safe(notice), look.muted), view.width)
        runs = [Run(lines, (ASKING, f"bold {look.accent}"), look.band)]
        if long:
            label = "fold" if self.unfolded else f"{len(typed) - len(head):,} more characters"
            runs.append(self._fold(Text(label, look.muted), view, look.band))
        return runs

    def _handover(self, view: View) -> list[Run]:
        if not (self.after and self.message.model) or self.after == self.message.model:
            return []
        now, before = (PurePath(name).name for name in (self.message.model, self.after))
        return Note(f"From here {now} answers, in place of {before}.").runs(view)

    def _reasoning(self, drawing: _Drawing) -> list[Run]:
        message, look, shown = self.message, drawing.view.look, drawing.reasoning
        read, words = self._words
        words += len(re.compile(r"(?<!\S)\S").findall(message.reasoning, read))
        self._words = len(message.reasoning), words
        if not words:
            return []
        thinking = self.streaming and not (message.content or message.calls)
        label = f"{'Thinking…' if thinking else 'Thought'} · {words:,} words"
        runs = [self._fold(Text(label, look.muted), drawing.view)]
        if self.unfolded:
            new = Text().append(safe(message.reasoning[shown.taken :]), f"italic {look.muted}")
            runs += map(Run, shown.extend(new, len(message.reasoning)))
        return runs

    def _answer(self, drawing: _Drawing) -> list[Run]:
        look, shown, message = drawing.view.look, drawing.coloured, self.message
        if drawing.view.sources and self.pieces:
            new = (
                (safe(text), look.of_source(source)) for text, source in self.pieces[shown.taken :]
            )
            parts = shown.extend(Text.assemble(*new), len(self.pieces))
        else:
            parts = drawing.answer.render(message.content, finished=not self.streaming)
        parts = [part for part in parts if part]
        if not parts and self.streaming and not (message.reasoning or message.calls):
            parts = [wrap(Text("…", look.muted), 9)]
        return [Run(part, ("" if at else "●", look.accent)) for at, part in enumerate(parts)]

    def _call(self, call: Call, view: View) -> list[Run]:
        look = view.look
        state = _STATES.get(call.state, call.state)
        if self.streaming:
            state = f"{len(call.arguments):,} characters…"
        elif call.state == "done":
            state = f"→ {call.result[:200]}"
        arguments = call.arguments[:200].strip().removeprefix("{").removesuffix("}")
        label = Text.assemble((safe(call.name[:60]), "bold"), (f"({safe(arguments)}", look.muted))
        label.truncate(view.width * 3 // 5, overflow="ellipsis")
        label.append(") ", look.muted)
        label.append(safe(state), look.error if call.state == "failed" else look.muted)
        runs = [self._fold(label, view)]
        if call.state == "failed" and not self.unfolded:
            why = wrap(Text(safe(call.result[:400]), look.muted), view.width)
            runs.append(Run(why[:_FOLDED_FAILURE_LINES]))
        if self.unfolded and not self.streaming:
            result = f"\n{safe(call.result)}" * (call.state not in ("", "running"))
            text = Text.assemble((safe(call.arguments), look.accent), (result, look.muted))
            runs.append(Run(wrap(text, view.width)))
        return runs

    def _fold(self, label: Text, view: View, background: str = "") -> Run:
        mark = ("▾" if self.unfolded else "▸", view.look.muted)
        return Run([one_line(label, view.width)], mark, background, folds=True)

    def _footer(self, view: View) -> list[Run]:
        message, parts = self.message, [self.version]
        if message.role == "assistant" and not self.streaming:
            ending = "not answered, and left out of later prompts" if message.refused else ""
            parts.append(ending or _ENDINGS.get(message.finish, ""))
        # The panel has the figures of the latest reply.
        if view.sources != self.latest and not (self.latest and message.calls):
            parts += message.usage.split(" · ")[: None if view.sources else 2]
        text = " · ".join(filter(None, parts))
        return [Run(wrap(Text(safe(text), view.look.muted), view.width))] if text else []
