"""The dialog that offers a catalog pair, and shows its download."""

import threading
import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import ProgressBar, Static

import localspec
from localspec_registry.library import catalog
from localspec_registry.progress import size_text
from localspec_tui import figures
from localspec_tui.chat.screens.dialogs import Dialog, heading
from localspec_tui.safe import safe

# The small model is offered only if its download is less than this share of the starter's.
_WORTH_OFFERING = 0.75


class _Cancelled(Exception):
    pass


class DownloadDialog(Dialog[str]):
    """A dialog that answers with the installed target's name, or with "" to list other models.

    With the starter, it offers a small model too. The pull's thread only sets fields.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "start", "Download"),
        Binding("s,S", "start_small", "Download a small model"),
        Binding("f4", "dismiss('')", "Other models"),
    ]

    def __init__(self, entry: catalog.Entry, is_starter: bool = False) -> None:
        super().__init__()
        self._entry, self._is_starter = entry, is_starter
        small = catalog.find(catalog.SMALL_STARTER)[0]
        is_smaller = small.pair_size < _WORTH_OFFERING * entry.pair_size
        self._small = small if is_starter and is_smaller else None
        self._pulling = self._cancelled = False
        self._notes: list[str] = []
        self._progress: localspec.Progress | None = None
        self._stage_began = (0.0, 0)
        self._outcome: str | Exception | None = None

    def compose(self) -> ComposeResult:
        welcome = "Welcome to localspec. Download a first model?"
        offer = _offer(self._entry)
        if self._is_starter:
            offer = f"This is the best model that should run well on this machine:\n\n{offer}"
        if not self._entry.checked:
            offer += "\nThis file has not been checked on the hub, and may have moved."
        with Vertical(classes="dialog"):
            yield heading(welcome if self._is_starter else "Download")
            yield Static(offer, id="offer", markup=False)
            yield Static(id="note", markup=False)
            yield Static(id="stage", markup=False)
            yield ProgressBar(total=1)
            yield Static(self._keys("download"), classes="hint")

    def on_mount(self) -> None:
        self.query_one(ProgressBar).display = False
        self._timer = self.set_interval(0.2, self._show)

    def on_unmount(self) -> None:
        self._cancelled = True

    def action_start(self) -> None:
        if not self._pulling:
            self._pulling, self._outcome, self._notes = True, None, []
            # The notes need the room, and an error about a missing file has the same warning.
            self.query_one("#offer", Static).update(_offer(self._entry))
            self.query_one("#note").remove_class("error")
            self.query("#note, #stage").set(display=True)
            self.query_one(".hint", Static).update("Esc cancel; a later download resumes")
            threading.Thread(target=self._pull, daemon=True).start()

    def action_start_small(self) -> None:
        if self._small and not self._pulling:
            self._entry, self._small = self._small, None
            self.action_start()

    def _keys(self, enter: str) -> str:
        small = (
            f"\nS start with a small model ({size_text(self._small.pair_size)})"
            if self._small
            else ""
        )
        return f"Enter {enter} · F4 other models · Esc back{small}"

    def _pull(self) -> None:
        try:
            self._outcome = localspec.pull(self._entry.name, self._report).target.name
        except Exception as error:
            self._outcome = error

    def _report(self, progress: localspec.Progress) -> None:
        if self._cancelled:
            raise _Cancelled
        if progress.stage == "note":
            if progress.message not in self._notes:
                self._notes = [*self._notes[-1:], progress.message]
            return
        last = self._progress
        if last is None or (last.stage, last.message) != (progress.stage, progress.message):
            self._stage_began = time.monotonic(), progress.done
        self._progress = progress

    def _show(self) -> None:
        note, bar = self.query_one("#note", Static), self.query_one(ProgressBar)
        if isinstance(self._outcome, str) and self.is_active:
            self._timer.stop()
            self.dismiss(self._outcome)
        elif isinstance(self._outcome, Exception) and self._pulling:
            self._pulling, self._progress, bar.display = False, None, False
            note.add_class("error").update(safe(self._outcome))
            self.query_one("#stage", Static).update("")
            self.query_one(".hint", Static).update(self._keys("try again"))
        elif self._pulling:
            note.update(safe("\n".join(self._notes) or "Asking the hub…"))
            if progress := self._progress:
                self.query_one("#stage", Static).update(safe(self._describe(progress)))
                bar.display = True
                bar.update(total=progress.total, progress=progress.done)

    def _describe(self, progress: localspec.Progress) -> str:
        text = f"{figures.STAGES[progress.stage]} {progress.message}"
        began, done_then = self._stage_began
        if progress.stage != "download":
            return text
        speed = (progress.done - done_then) / max(time.monotonic() - began, 0.1)
        return f"{text} · {size_text(progress.total)} · {size_text(speed)}/s"


def _offer(entry: catalog.Entry) -> str:
    drafts = ["its built-in head" if name == "built-in" else name for name in entry.drafters]
    projector = ", plus its projector for images" if entry.projector else ""
    lines = [
        entry.name,
        entry.description,
        f"Sped up by {' or '.join(drafts)}" if drafts else "",
        f"{size_text(entry.pair_size)} from huggingface.co{projector}",
        f"Licence: {entry.licence}",
    ]
    return "\n".join(filter(None, lines))
