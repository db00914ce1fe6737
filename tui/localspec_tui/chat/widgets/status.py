"""The one-line areas: the heading, what is going on, and the keys."""

from textual.app import RenderResult
from textual.content import Content
from textual.widget import Widget

import localspec
from localspec_tui import figures
from localspec_tui.chat.model_host import ModelState
from localspec_tui.safe import safe

_BETWEEN_KEYS = "   "


class Line(Widget):
    """A line with text on the left, and on the right what stays whole when the two do not fit."""

    ALLOW_SELECT = False

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.left = self.right = Content()

    def set(self, left: str | Content, right: str | Content = "") -> None:
        left, right = (
            Content(safe(text).replace("\n", " ")) if isinstance(text, str) else text
            for text in (left, right)
        )
        if (left, right) != (self.left, self.right):
            self.left, self.right = left, right
            self.refresh()

    def render(self) -> RenderResult:
        right = (
            (Content("  ") + self.right).stylize("not bold $foreground 60%") if self.right else ""
        )
        room = max(12, self.size.width - len(right))
        return self._within(room).truncate(room, ellipsis=True, pad=True) + right

    def _within(self, room: int) -> Content:
        return self.left


class KeysLine(Line):
    """A line of keys, which leaves out whole keys where it has no room."""

    def _within(self, room: int) -> Content:
        left = self.left
        while left.cell_length > room and _BETWEEN_KEYS in left.plain:
            left = left[: left.plain.rindex(_BETWEEN_KEYS)]
        return left


def keys_text(*keys: tuple[str, str]) -> Content:
    texts = (Content.assemble((key, "bold"), f" {does}") for key, does in keys)
    return Content(_BETWEEN_KEYS).join(texts)


def names_text(model: ModelState) -> str:
    """A draft that is named after its model would leave the chat's title no room."""
    return " + ".join([model.name, *(each.removeprefix(f"{model.name}-") for each in model.drafts)])


def gauge_text(model: ModelState, tokens_used: int, left_out: int) -> str:
    place = f"server, {model.device}" if model.in_server else model.device
    text = f"{place} · context {tokens_used / model.context:.0%}"
    return f"{text} · {figures.count(left_out, 'message')} left out" if left_out else text


def progress_text(label: str, done: float, total: float) -> Content:
    """Without a total, only the stage is known."""
    label = safe(label).replace("\n", " ")
    if not total:
        return Content(f"{label}…")
    bar = figures.bar(done / total, 20)
    full, rest = "━" * bar.count("━"), "─" * bar.count("─")
    return Content.assemble(f"{label} ", (full, "$text-primary"), rest, f" {done / total:.0%}")


def prefill_text(progress: localspec.Prefill) -> Content:
    return progress_text("Reading the prompt", progress.done, progress.total)
