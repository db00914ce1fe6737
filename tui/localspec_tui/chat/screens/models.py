"""The screen of installed and catalog models, to switch, choose a draft, or download."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import DataTable

import localspec
from localspec.api import internal
from localspec_registry import library, pairing
from localspec_registry.library import LocalModel, catalog
from localspec_registry.progress import size_text
from localspec_tui.chat.model_host import ModelState
from localspec_tui.chat.screens.dialogs import pick
from localspec_tui.chat.screens.download import DownloadDialog
from localspec_tui.chat.widgets.status import Line, keys_text
from localspec_tui.safe import safe


@dataclass(frozen=True)
class ModelChoice:
    model: str
    draft: str | None = "auto"


class ModelsScreen(Screen[ModelChoice | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Use or download", priority=True),
        Binding("d,D", "draft", "Choose a draft"),
        Binding("escape,f4,ctrl+c", "dismiss(None)", "Back"),
    ]

    def __init__(self, loaded: ModelState | None) -> None:
        super().__init__()
        self._in_use = loaded
        self._rows: list[LocalModel | catalog.Entry] = []

    def compose(self) -> ComposeResult:
        yield Line("heading")
        yield DataTable[Text](cursor_type="row")
        yield Line("status")

    def on_mount(self) -> None:
        self.query_one("#status", Line).set(
            keys_text(("Enter", "use or download"), ("D", "choose a draft"), ("Esc", "back"))
        )
        self.query_one("#heading", Line).set(
            "Models", "● in use  ✓ installed  ↓ in the catalog  ? unchecked"
        )
        self.query_one(DataTable).add_columns("", "Model", "Size", "Fits", "Draft")
        self._fill()

    @work
    async def _fill(self) -> None:
        try:
            rows = await asyncio.to_thread(self._list_rows)
        except localspec.LocalspecError as error:
            self.notify(safe(error), severity="error", markup=False)
            return
        self._rows = [row for row, _ in rows]
        self.query_one(DataTable).add_rows([Text(safe(c)) for c in cells] for _, cells in rows)

    def _list_rows(self) -> list[tuple[LocalModel | catalog.Entry, list[str]]]:
        installed, capacity = library.scan(), internal.capacity.Capacity.here()
        rows: list[tuple[LocalModel | catalog.Entry, list[str]]] = []
        for model in installed.models:
            drafts = pairing.choose(model, installed)
            fit = capacity.fit(sum(part.info.size for part in (model, *drafts)))
            mark, names = "✓", [draft.name for draft in drafts]
            if self._in_use and self._in_use.name == model.name:
                mark, names = "●", self._in_use.drafts
            size = size_text(model.info.size)
            rows.append((model, [mark, model.name, size, fit, " + ".join(names) or "lookup"]))
        for entry in catalog.entries():
            if not (installed.get(entry.name) or library.copies_of(entry, installed)):
                size, fit = size_text(entry.size), capacity.fit(entry.pair_size)
                mark, draft = "↓" if entry.checked else "↓?", " + ".join(entry.drafters)
                rows.append((entry, [mark, entry.name, size, fit, draft or "lookup"]))
        return rows

    def on_data_table_row_selected(self) -> None:
        self.action_choose()

    @work
    async def action_choose(self) -> None:
        row = self._current()
        if isinstance(row, LocalModel):
            self.dismiss(ModelChoice(row.name))
        elif row and (name := await self.app.push_screen_wait(DownloadDialog(row))):
            self.dismiss(ModelChoice(name))

    @work
    async def action_draft(self) -> None:
        model = self._current()
        if not isinstance(model, LocalModel):
            self.notify("Download the model first.")
            return
        drafts = await asyncio.to_thread(draft_choices, model)
        if name := await pick(self.app, f"Draft for {model.name}", drafts):
            self.dismiss(ModelChoice(model.name, None if name == "none" else name))

    def _current(self) -> LocalModel | catalog.Entry | None:
        return self._rows[self.query_one(DataTable).cursor_row] if self._rows else None


def draft_choices(target: LocalModel) -> dict[str, str]:
    """The values that `draft` may have for a target, each with a description."""
    ranked = pairing.rank(target, library.scan())
    matching = {each.model.name: each.reason for each in ranked if each.vocab.match != "none"}
    return {"auto": "the best that is installed", "none": "lookup only"} | matching
