"""The one-line areas: the heading, what is going on, and the figures."""

from textual.app import RenderResult
from textual.content import Content
from textual.widget import Widget

import localspec
from localspec_tui import figures
from localspec_tui.safe import safe


class Line(Widget):
    """Text on the left, and on the right what stays whole when the two do not fit."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.left = self.right = ""

    def set(self, left: str, right: str = "") -> None:
        left, right = (safe(text).replace("\n", " ") for text in (left, right))
        if (left, right) != (self.left, self.right):
            self.left, self.right = left, right
            self.refresh()

    def render(self) -> RenderResult:
        right = Content(f"  {self.right}" if self.right else "").stylize("not bold $text-muted")
        room = max(12, self.size.width - right.cell_length)
        return Content(self.left).truncate(room, ellipsis=True, pad=True) + right


def speed_text(stats: localspec.Stats) -> str:
    if not stats.tokens_per_second:
        return ""
    speed = f"{stats.tokens_per_second:.{int(stats.tokens_per_second < 100)}f} tok/s"
    if not stats.drafted:
        return speed
    rates = f"{speed} · {stats.acceptance_rate:.0%} accepted · {stats.tokens_per_step:.1f}/step"
    estimated = stats.estimated_speedup != 1
    return f"{rates} · est. {stats.estimated_speedup:.1f}×" if estimated else rates


def gauge_text(used: int, size: int) -> str:
    return f"context {figures.bar(used / size, 5)} {used / size:.0%}"


def prefill_text(progress: localspec.Prefill) -> str:
    bar = figures.bar(progress.done / progress.total, 20)
    return f"Reading the prompt {bar} {progress.done}/{progress.total}"
