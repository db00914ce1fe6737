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
class RenderOptions:
    """The options that an entry is drawn with. With `sources`, text is coloured by its source."""

    width: int
    palette: Palette
    sources: bool


@dataclass(frozen=True)
class LineGroup:
    """Lines that belong together. `mark` stands in the margin beside the first.

    A click on one that `folds` opens or closes its entry.
    """

    lines: Sequence[Strip]
    mark: tuple[str, str] = ("", "")
    background: str = ""
    folds: bool = False


GAP = LineGroup([BLANK])


class Entry(Protocol):
    """An item of the transcript."""

    def line_groups(self, options: RenderOptions) -> list[LineGroup]: ...


@dataclass(eq=False)
class Note:
    """A line from the app, which is not part of the chat."""

    text: str
    error: bool = False

    def line_groups(self, options: RenderOptions) -> list[LineGroup]:
        colour = options.palette.error if self.error else options.palette.muted
        mark = ("!" if self.error else "·", f"bold {colour}")
        return [LineGroup(wrap(Text(safe(self.text), colour), options.width), mark)]


class MemoryMark:
    """The line above which the messages are left out of the model's prompt."""

    def line_groups(self, options: RenderOptions) -> list[LineGroup]:
        palette = options.palette
        text = Text("The model's memory starts here ", f"bold {palette.lookup}")
        text.append("· its context has no room for the above ", f"not bold {palette.muted}")
        text.append("─" * (options.width - text.cell_len), f"not bold {palette.muted}")
        return [LineGroup(wrap(text, options.width), ("↓", f"bold {palette.lookup}"))]


class Welcome:
    """The text that an empty chat shows."""

    def line_groups(self, options: RenderOptions) -> list[LineGroup]:
        palette = options.palette
        text = Text.assemble(
            ("localspec\n", f"bold {palette.accent}"),
            "Ask anything. The model runs on this machine, and your chats stay on it.\n",
        )
        for key, does in _FIRST_STEPS:
            text.append(f"\n{key:<7}", "bold").append(does, palette.muted)
        return [GAP, LineGroup(wrap(text, options.width), ("»", f"bold {palette.accent}"))]


@dataclass(eq=False)
class _RenderCache:
    """The part of a reply that has been drawn, so that a frame only adds to it."""

    options: RenderOptions
    answer: "StreamingMarkdown"
    reasoning: GrowingText
    coloured: GrowingText


@dataclass(eq=False)
class Turn:
    """A message in the transcript.

    `pieces` has the text by source, for a reply that was generated in this window.

    `after` is the model of the reply before it. Only the `latest` reply shows its figures.
    """

    message: Message
    version: str = ""
    after: str = ""
    latest: bool = True
    streaming: bool = False
    unfolded: bool = False
    pieces: list[tuple[str, str]] = field(default_factory=list)
    _cache: _RenderCache | None = None
    _words: tuple[int, int] = (0, 0)

    def line_groups(self, options: RenderOptions) -> list[LineGroup]:
        if self.message.role == "user":
            return self._question(options) + self._footer(options)
        if self._cache is None or self._cache.options != options:
            from localspec_tui.chat.markdown.streaming import StreamingMarkdown

            answer = StreamingMarkdown(options.width, options.palette)
            self._cache = _RenderCache(
                options, answer, GrowingText(options.width), GrowingText(options.width)
            )
        calls = [group for call in self.message.calls for group in self._call(call, options)]
        parts = [
            self._handover(options),
            [group for each in self.message.notices for group in Note(each).line_groups(options)],
            self._reasoning(self._cache),
            self._answer(self._cache),
            calls,
            self._footer(options),
        ]
        return [group for part in parts if part for group in (GAP, *part)][1:]

    def _question(self, options: RenderOptions) -> list[LineGroup]:
        palette, typed = options.palette, self.message.content
        head = "\n".join(typed[:_FOLDED_PROMPT_CHARACTERS].split("\n")[:_FOLDED_PROMPT_LINES])
        long = len(typed) - len(head) > options.width
        lines = wrap(Text(safe(head if long and not self.unfolded else typed)), options.width)
        lines = lines if typed else []
        for each in self.message.attachments:
            chip = Text.assemble(f"+ {safe(each.name)} ", (f"· {each.summary}", palette.muted))
            lines.append(one_line(chip, options.width))
            for notice in each.notices:
                lines += wrap(Text(safe(notice), palette.muted), options.width)
        line_groups = [LineGroup(lines, (ASKING, f"bold {palette.accent}"), palette.band)]
        if long:
            label = "fold" if self.unfolded else f"{len(typed) - len(head):,} more characters"
            line_groups.append(self._fold(Text(label, palette.muted), options, palette.band))
        return line_groups

    def _handover(self, options: RenderOptions) -> list[LineGroup]:
        if not (self.after and self.message.model) or self.after == self.message.model:
            return []
        now, before = (PurePath(name).name for name in (self.message.model, self.after))
        return Note(f"From here {now} answers, in place of {before}.").line_groups(options)

    def _reasoning(self, cache: _RenderCache) -> list[LineGroup]:
        message, palette, shown = self.message, cache.options.palette, cache.reasoning
        read, words = self._words
        words += len(re.compile(r"(?<!\S)\S").findall(message.reasoning, read))
        self._words = len(message.reasoning), words
        if not words:
            return []
        thinking = self.streaming and not (message.content or message.calls)
        label = f"{'Thinking…' if thinking else 'Thought'} · {words:,} words"
        line_groups = [self._fold(Text(label, palette.muted), cache.options)]
        if self.unfolded:
            new = Text().append(safe(message.reasoning[shown.taken :]), f"italic {palette.muted}")
            line_groups += map(LineGroup, shown.extend(new, len(message.reasoning)))
        return line_groups

    def _answer(self, cache: _RenderCache) -> list[LineGroup]:
        palette, shown, message = cache.options.palette, cache.coloured, self.message
        if cache.options.sources and self.pieces:
            new = (
                (safe(text), palette.of_source(source))
                for text, source in self.pieces[shown.taken :]
            )
            parts = shown.extend(Text.assemble(*new), len(self.pieces))
        else:
            parts = cache.answer.render(message.content, finished=not self.streaming)
        parts = [part for part in parts if part]
        if not parts and self.streaming and not (message.reasoning or message.calls):
            parts = [wrap(Text("…", palette.muted), 9)]
        return [
            LineGroup(part, ("" if at else "●", palette.accent)) for at, part in enumerate(parts)
        ]

    def _call(self, call: Call, options: RenderOptions) -> list[LineGroup]:
        palette = options.palette
        state = _STATES.get(call.state, call.state)
        if self.streaming:
            state = f"{len(call.arguments):,} characters…"
        elif call.state == "done":
            state = f"→ {call.result[:200]}"
        arguments = call.arguments[:200].strip().removeprefix("{").removesuffix("}")
        label = Text.assemble(
            (safe(call.name[:60]), "bold"), (f"({safe(arguments)}", palette.muted)
        )
        label.truncate(options.width * 3 // 5, overflow="ellipsis")
        label.append(") ", palette.muted)
        label.append(safe(state), palette.error if call.state == "failed" else palette.muted)
        line_groups = [self._fold(label, options)]
        if call.state == "failed" and not self.unfolded:
            why = wrap(Text(safe(call.result[:400]), palette.muted), options.width)
            line_groups.append(LineGroup(why[:_FOLDED_FAILURE_LINES]))
        if self.unfolded and not self.streaming:
            result = "" if call.state in ("", "running") else f"\n{safe(call.result)}"
            text = Text.assemble((safe(call.arguments), palette.accent), (result, palette.muted))
            line_groups.append(LineGroup(wrap(text, options.width)))
        return line_groups

    def _fold(self, label: Text, options: RenderOptions, background: str = "") -> LineGroup:
        mark = ("▾" if self.unfolded else "▸", options.palette.muted)
        return LineGroup([one_line(label, options.width)], mark, background, folds=True)

    def _footer(self, options: RenderOptions) -> list[LineGroup]:
        message, parts = self.message, [self.version]
        if message.role == "assistant" and not self.streaming:
            ending = "not answered, and left out of later prompts" if message.refused else ""
            parts.append(ending or _ENDINGS.get(message.finish, ""))
            if self.latest and message.cut and not message.refused:
                parts.append("/continue goes on")
        # The panel has the figures of the latest reply.
        if options.sources != self.latest and not (self.latest and message.calls):
            parts += message.usage.split(" · ")[: None if options.sources else 2]
        text = " · ".join(filter(None, parts))
        return (
            [LineGroup(wrap(Text(safe(text), options.palette.muted), options.width))]
            if text
            else []
        )
