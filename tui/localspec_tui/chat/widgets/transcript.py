"""The conversation, drawn line by line so that its length costs nothing."""

from collections.abc import Sequence

from rich.segment import Segment
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip

from localspec_tui.chat.entries import Entry, Turn, View
from localspec_tui.chat.look import Look

_PAGE = 20
_WIDEST = 110


class Transcript(ScrollView, can_focus=False):
    """Only the latest entries are drawn, and earlier ones as the user scrolls up to them."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.entries: list[Entry] = []
        self._sources = False
        self._view: View | None = None
        self._first = 0
        self._drawn: dict[Entry, list[Strip]] = {}
        self._lines: list[Strip] = []

    @property
    def text(self) -> str:
        return "\n".join(line.text.rstrip() for line in self._lines)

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
        self._lay_out()

    def redraw(self, entry: Entry) -> None:
        self._drawn.pop(entry, None)
        self._lay_out()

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
        line = self.scroll_offset.y + offset.y if offset else len(self._lines)
        if line < len(self._lines) and self._lines[line].text.startswith(("▸", "▾")):
            for entry in self.entries[self._first :]:
                line -= len(self._drawn[entry])
                if line < 0 and isinstance(entry, Turn):
                    entry.unfolded = not entry.unfolded
                    self.redraw(entry)
                    return

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self._first and new_value < min(old_value, self.size.height):
            self.call_later(self._draw_earlier)

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y, self.size.width
        line = self._lines[index] if index < len(self._lines) else Strip([])
        if (selection := self.text_selection) and (span := selection.get_span(index)):
            line = self._highlighted(line, *span)
        line = line.apply_style(self.rich_style).adjust_cell_length(width, self.rich_style)
        return line.apply_offsets(0, index)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        return selection.extract(self.text), "\n"

    def _highlighted(self, line: Strip, start: int, end: int) -> Strip:
        text = line.text
        cells = [Segment(text[:cut]).cell_length for cut in (start, len(text) if end < 0 else end)]
        style = self.screen.get_component_rich_style("screen--selection", partial=True)
        chosen = Strip(Segment.apply_style(line.crop(*cells), post_style=style.background_style))
        return Strip.join([line.crop(0, cells[0]), chosen, line.crop(cells[1])])

    def _draw_earlier(self) -> None:
        if self._first and self.scroll_y < self.size.height:
            height, top = len(self._lines), self.scroll_y
            self._first = max(0, self._first - _PAGE)
            self._lay_out()
            self.scroll_to(y=top + len(self._lines) - height, animate=False, immediate=True)

    def _restyle(self) -> None:
        width = min(self.scrollable_content_region.width - 1, _WIDEST)
        view = View(width, Look.of(self.app), self._sources)
        if width > 0 and view != self._view:
            self._view, self._drawn = view, {}
            self._lay_out()

    def _lay_out(self) -> None:
        if self._view is None:
            return
        self._lines = []
        for entry in self.entries[self._first :]:
            if entry not in self._drawn:
                self._drawn[entry] = [*entry.lines(self._view), Strip([])]
            self._lines += self._drawn[entry]
        self.virtual_size = Size(self._view.width, len(self._lines))
        self.refresh()
