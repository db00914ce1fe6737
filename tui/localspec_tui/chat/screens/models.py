"""The screen of installed and catalog models, to filter, switch, choose a draft, or download."""

import asyncio
from dataclasses import dataclass, replace
from typing import ClassVar

from rich.text import Text
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import DataTable, Input

import localspec
from localspec.api import internal
from localspec_registry import library, pairing
from localspec_registry.library import LocalModel, catalog
from localspec_registry.progress import size_text
from localspec_registry.search import summary
from localspec_tui.chat.model_host import ModelState
from localspec_tui.chat.screens.dialogs import pick
from localspec_tui.chat.screens.download import DownloadDialog
from localspec_tui.chat.widgets.status import KeysLine, Line, keys_text
from localspec_tui.estimates import RunEstimate, drafts_text, speed_text
from localspec_tui.safe import safe

# The width of all the columns but the name's, with their margins.
_OTHER_COLUMNS = 49
_IN_USE = "●"


@dataclass(frozen=True)
class ModelChoice:
    model: str
    draft: str | None = "auto"


@dataclass(frozen=True)
class _ModelRow:
    source: LocalModel | catalog.Entry
    mark: str
    estimate: RunEstimate

    def cells(self, name_width: int) -> list[Text]:
        model, speed = self.estimate.model, self.estimate.speed
        # The end of a long name says the most, with its size and its format.
        name = model.name if len(model.name) <= name_width else "…" + model.name[1 - name_width :]
        fit = self.estimate.fit.removesuffix(" GPU")
        figures = size_text(model.size), fit, speed_text(speed) if speed else ""
        cells = self.mark, name, *figures, " ".join(model.capabilities).replace("thinking", "think")
        return [Text(safe(cell), "" if self.estimate.fits else "dim") for cell in cells]


class ModelsScreen(Screen[ModelChoice | None]):
    """A list of models under a filter, which keeps the focus."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+d", "draft", "Choose a draft", priority=True),
        Binding("up", "move('cursor_up')", show=False),
        Binding("down", "move('cursor_down')", show=False),
        Binding("pageup", "move('page_up')", show=False, priority=True),
        Binding("pagedown", "move('page_down')", show=False, priority=True),
        Binding("escape,f4,ctrl+c", "dismiss(None)", "Back"),
    ]

    def __init__(self, loaded: ModelState | None) -> None:
        super().__init__()
        self._in_use = loaded
        self._rows: list[_ModelRow] = []
        self._shown: list[_ModelRow] = []
        self._listed = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield Line("heading")
        yield Input(placeholder="Type to filter, such as: qwen 4b vision", compact=True)
        table = DataTable[Text](cursor_type="row")
        table.can_focus = False
        yield table
        yield Line("description")
        yield Line("drafts")
        yield KeysLine("status")

    def on_mount(self) -> None:
        self.query_one("#status", Line).set(
            keys_text(("Enter", "use or download"), ("Ctrl+D", "choose a draft"), ("Esc", "back"))
        )
        self.query_one("#heading", Line).set(
            "Models", f"{_IN_USE} in use  ✓ installed  ↓ in the catalog  ? unchecked"
        )
        self._fill()

    @work
    async def _fill(self) -> None:
        try:
            self._rows = await asyncio.to_thread(self._list_rows)
        except localspec.LocalspecError as error:
            self.notify(safe(error), severity="error", markup=False)
        self._filter()
        self._listed.set()

    def _list_rows(self) -> list[_ModelRow]:
        installed, machine = library.scan(), internal.capacity.Capacity.here()
        rows = []
        for model in installed.models:
            mark, about = "✓", summary.of_installed(model, pairing.choose(model, installed))
            if self._in_use and self._in_use.name == model.name:
                mark, about = _IN_USE, replace(about, drafts=tuple(self._in_use.drafts))
            rows.append(_ModelRow(model, mark, RunEstimate.of(about, machine)))
        for entry in catalog.entries():
            if entry.kind == "text" and not (about := summary.of_entry(entry, installed)).installed:
                mark = "↓" if entry.checked else "↓?"
                rows.append(_ModelRow(entry, mark, RunEstimate.of(about, machine)))
        return rows

    def on_input_changed(self) -> None:
        self._filter()

    def _filter(self) -> None:
        words, table = self.query_one(Input).value.split(), self.query_one(DataTable)
        self._shown = [row for row in self._rows if row.estimate.model.matches(words)]
        name_width = max(20, self.app.size.width - _OTHER_COLUMNS)
        rows = [row.cells(name_width) for row in self._shown]
        table.clear(columns=True)
        # The table measures its columns only when idle, and keeps any cell that it drew before.
        for at, label in enumerate(("", "Model", "Size", "Fits", "Tok/s", "Has")):
            table.add_column(label, width=max([len(label), *(row[at].cell_len for row in rows)]))
        table.add_rows(rows)
        if not words and _IN_USE in (marks := [row.mark for row in self._shown]):
            table.move_cursor(row=marks.index(_IN_USE))
        self._describe()

    def on_data_table_row_highlighted(self) -> None:
        self._describe()

    def _describe(self) -> None:
        first, second = "No model has these words." * bool(self._rows), ""
        if row := self._current():
            model = row.estimate.model
            first, second = model.description, f"{model.name} · draft: {drafts_text(model)}"
        elif self._rows:
            second = "`localspec search` looks on the hub too."
        self.query_one("#description", Line).set(first)
        self.query_one("#drafts", Line).set(second)

    async def action_move(self, action: str) -> None:
        await self.query_one(DataTable).run_action(action)

    @on(Input.Submitted)
    @on(DataTable.RowSelected)
    def _selected(self) -> None:
        self._choose()

    @work(exclusive=True, group="choice")
    async def _choose(self) -> None:
        await self._listed.wait()  # A fast typist is done before the models are listed.
        model = row.source if (row := self._current()) else None
        if isinstance(model, LocalModel):
            self.dismiss(ModelChoice(model.name))
        elif model and (name := await self.app.push_screen_wait(DownloadDialog(model))):
            self.dismiss(ModelChoice(name))

    @work
    async def action_draft(self) -> None:
        model = row.source if (row := self._current()) else None
        if not isinstance(model, LocalModel):
            self.notify("Choose an installed model first.")
            return
        drafts = await asyncio.to_thread(draft_choices, model)
        if name := await pick(self.app, f"Draft for {model.name}", drafts):
            self.dismiss(ModelChoice(model.name, None if name == "none" else name))

    def _current(self) -> _ModelRow | None:
        return self._shown[self.query_one(DataTable).cursor_row] if self._shown else None


def draft_choices(target: LocalModel) -> dict[str, str]:
    """The values that `draft` may have for a target, each with a description."""
    ranked = pairing.rank(target, library.scan())
    matching = {each.model.name: each.reason for each in ranked if each.vocab.match != "none"}
    return {"auto": "the best that is installed", "none": "lookup only"} | matching
