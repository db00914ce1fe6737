"""The panel that shows speculation at work."""

from collections import Counter
from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Sparkline, Static

import localspec
from localspec_tui import figures
from localspec_tui.chat.palette import Palette
from localspec_tui.chat.reply_stream import ReplyStream
from localspec_tui.safe import safe

_SOURCES = ("draft", "head", "lookup", "target")
_WIDTH = 24


class Panel(VerticalScroll, can_focus=False):
    def compose(self) -> ComposeResult:
        yield Static("Text by source", classes="heading")
        yield Static(id="sources")
        yield Static("Speed", classes="heading")
        yield Static(id="figures", markup=False)
        yield Sparkline([], id="speeds")
        yield Static("Cost of checking tokens", classes="heading")
        yield Static(id="curve", markup=False)

    def show(self, stream: ReplyStream | None, curve: Sequence[float]) -> None:
        palette, written = Palette.of(self.app), stream.written if stream else Counter()
        lines = []
        for source in _SOURCES:
            share = written[source] / max(1, written.total())
            line = f"{source:<7}{'▇' * round(12 * share):<12}{share:>5.0%}"
            lines.append(
                Content.styled(line, "" if source == "target" else palette.of_source(source))
            )
        lines.append(Content.assemble(("rejected", palette.of_source("rejected")), " guesses"))
        self.query_one("#sources", Static).update(Content("\n").join(lines))
        rows = _figures(stream.stats if stream else localspec.Stats())
        if stream and stream.asleep:
            rows.append(f"Draft asleep: {safe(stream.asleep)}")
        self.query_one("#figures", Static).update("\n".join(rows))
        self.query_one(Sparkline).data = list(stream.speeds if stream else ())
        self.query_one(Sparkline).display = bool(stream and stream.speeds)
        plot = figures.curve_plot(curve, width=15, rows=5) if curve else []
        first = [f"One token takes {curve[0] * 1000:.0f} ms"] if curve else ["Not measured yet"]
        self.query_one("#curve", Static).update("\n".join(plot + first))


def _figures(stats: localspec.Stats) -> list[str]:
    if not stats.tokens_per_second:
        return ["Shown with a reply"]
    rows = {"tokens a second": f"{stats.tokens_per_second:.1f}"}
    if stats.drafted:
        rows["guesses accepted"] = f"{stats.acceptance_rate:.0%}"
        rows["tokens a step"] = f"{stats.tokens_per_step:.1f}"
    if stats.estimated_speedup != 1:
        rows["speed-up, about"] = f"{stats.estimated_speedup:.1f}×"
    return [name + value.rjust(_WIDTH - len(name)) for name, value in rows.items()]
