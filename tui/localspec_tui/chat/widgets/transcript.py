"""The conversation, drawn line by line so that its length costs nothing."""

import bisect
import itertools
from collections.abc import Sequence

from rich.segment import Segment
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip

from localspec_tui.chat.entries import GAP, Entry, LineGroup, RenderOptions, Turn
from localspec_tui.chat.lines import BLANK, filled, strip
from localspec_tui.chat.palette import Palette

# The same as `max-width` of #desk in the style sheet.
_WIDEST = 96
_GUTTER = 3
_PAGE = 8


class Transcript(ScrollView, can_focus=False):
    """A view that draws the latest entries, and earlier ones as the user scrolls up to them."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.entries: list[Entry] = []
        self._sources = False
        self._options: RenderOptions | None = None
        self._margin = 0
        self._first = 0
        self._drawn: dict[Entry, list[LineGroup]] = {}
        self._line_groups: list[tuple[Entry, LineGroup]] = []
        # The line at which each run starts, and last the count of lines.
        self._starts = [0]

    @property
    def text(self) -> str:
        return "\n".join(
            line.text.rstrip() for _, group in self._line_groups for line in group.lines
        )

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self._restyle())

    def on_resize(self) -> None:
        self._restyle()

    def show(self, entries: Sequence[Entry]) -> None:
        self.entries = list(entries)
        self._first = max(0, len(entries) - _PAGE)
        self._drawn = {}
        self._lay_out()
        self.anchor()

    def add(self, entry: Entry, before: Entry | None = None) -> None:
        at = self.entries.index(before) if before in self.entries else len(self.entries)
        self.entries.insert(at, entry)
        if at < self._first:
            self._first += 1
        self._lay_out()

    def take_out(self, entry: Entry) -> None:
        if entry in self.entries:
            if self.entries.index(entry) < self._first:
                self._first -= 1
            self.entries.remove(entry)
            self._lay_out()

    def redraw(self, entry: Entry) -> None:
        self._drawn.pop(entry, None)
        self._lay_out()

    def scroll_to_entry(self, entry: Entry) -> None:
        self._first = min(self._first, self.entries.index(entry))
        self._lay_out()
        at = next(at for at, (each, _) in enumerate(self._line_groups) if each is entry)
        self.release_anchor()
        self.scroll_to(y=self._starts[at], animate=False, immediate=True)

    def colour_by_source(self, on: bool) -> None:
        self._sources = on
        self._restyle()

    def toggle_folds(self) -> None:
        turns = [entry for entry in self.entries if isinstance(entry, Turn)]
        unfold = not all(turn.unfolded for turn in turns)
        for turn in turns:
            turn.unfolded = unfold
        self._drawn = {}
        self._lay_out()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and (line := self.scroll_offset.y + offset.y) < self._starts[-1]:
            entry, group = self._line_groups[bisect.bisect(self._starts, line) - 1]
            if group.folds and isinstance(entry, Turn):
                entry.unfolded = not entry.unfolded
                self.redraw(entry)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self._first and new_value < min(old_value, self.size.height):
            self.call_later(self._draw_earlier)

    def render_line(self, y: int) -> Strip:
        index, line = self.scroll_offset.y + y, BLANK
        if self._options and 0 <= index < self._starts[-1]:
            at = bisect.bisect(self._starts, index) - 1
            group, number = self._line_groups[at][1], index - self._starts[at]
            line = group.lines[number]
            if self.text_selection and (span := self._span(self.text_selection, index)):
                line = self._highlighted(line, span)
            mark, style = ("", "") if number else group.mark
            line = Strip.join([strip(mark.center(_GUTTER), style), line])
            if group.background:
                line = filled(line, self._options.width + _GUTTER + 1, group.background)
        line = Strip.join([strip(" " * self._margin), line]).apply_style(base := self.rich_style)
        return line.adjust_cell_length(self.size.width, base).apply_offsets(0, index)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        lines = enumerate(self.text.split("\n"))
        return "\n".join(t[span] for y, t in lines if (span := self._span(selection, y))), "\n"

    def _span(self, selection: Selection, y: int) -> slice | None:
        """The selected characters of a line, which leave out the margin."""
        if not (span := selection.get_span(y)):
            return None
        start, end = (max(0, each - self._margin - _GUTTER) for each in span)
        return slice(start, None if span[1] < 0 else end)

    def _highlighted(self, line: Strip, span: slice) -> Strip:
        start, end = (Segment(line.text[:cut]).cell_length for cut in (span.start, span.stop))
        style = self.screen.get_component_rich_style("screen--selection", partial=True)
        chosen = Segment.apply_style(line.crop(start, end), post_style=style.background_style)
        return Strip.join([line.crop(0, start), Strip(chosen), line.crop(end)])

    def _draw_earlier(self) -> None:
        if self._first and self.scroll_y < self.size.height:
            height, top = self._starts[-1], self.scroll_y
            self._first = max(0, self._first - _PAGE)
            self._lay_out()
            self.scroll_to(y=top + self._starts[-1] - height, animate=False, immediate=True)

    def _restyle(self) -> None:
        column = min(self.outer_size.width - 2, _WIDEST)
        self._margin = (self.outer_size.width - column) // 2 + 1
        options = RenderOptions(max(8, column - _GUTTER - 3), Palette.of(self.app), self._sources)
        if column > 0 and options != self._options:
            self._options, self._drawn = options, {}
        self._lay_out()

    def _lay_out(self) -> None:
        if self._options is None:
            return
        self._line_groups = []
        for entry in self.entries[self._first :]:
            if entry not in self._drawn:
                self._drawn[entry] = [GAP, *entry.line_groups(self._options)]
            self._line_groups += ((entry, group) for group in self._drawn[entry])
        self._starts = [
            0,
            *itertools.accumulate(len(group.lines) for _, group in self._line_groups),
        ]
        if self._first and self._starts[-1] < 2 * self.size.height:
            self._first = max(0, self._first - _PAGE)
            self._lay_out()
        self.virtual_size = Size(self._options.width, self._starts[-1])
        self.refresh()
