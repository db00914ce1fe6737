"""The panel that shows speculation at work."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Sparkline, Static

from localspec_tui import figures

_LEGEND = Content.assemble(
    ("draft ", "$text-success"),
    ("lookup ", "$text-warning"),
    "target\n",
    ("rejected", "strike $text-error"),
)


class Panel(Vertical):
    def compose(self) -> ComposeResult:
        yield Static(_LEGEND)
        yield Static("Speed by step", classes="heading")
        yield Sparkline([], id="speeds")
        yield Static("Pass cost by rows", id="curve-heading", classes="heading", markup=False)
        yield Static(id="curve", markup=False)

    def show_speeds(self, speeds: Sequence[float]) -> None:
        self.query_one(Sparkline).data = list(speeds)

    def show_curve(self, times: Sequence[float]) -> None:
        plot = [*figures.curve_plot(times, width=12), f"1 row: {times[0] * 1000:.0f} ms"]
        self.query_one("#curve", Static).update("\n".join(plot))
