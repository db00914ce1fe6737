"""Figures in words and small plots, shared by the commands and the chat."""

from collections.abc import Sequence

from localspec import Stats

STAGES = {
    "download": "Downloading",
    "verify": "Verifying",
    "convert": "Converting",
    "quantise": "Quantising",
    "check": "Checking",
    "load": "Loading",
    "measure": "Measuring",
    "distill": "Distilling:",
}


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def usage(stats: Stats) -> str:
    parts = [
        "1 token" if stats.tokens == 1 else f"{stats.tokens} tokens",
        f"{stats.tokens_per_second:.1f} tok/s",
    ]
    if stats.drafted:
        parts.append(f"{stats.acceptance_rate:.0%} accepted")
    return " · ".join([*parts, f"first token {stats.first_token_seconds:.1f} s"])


def bar(share: float, width: int) -> str:
    filled = round(min(1.0, max(0.0, share)) * width)
    return "━" * filled + "─" * (width - filled)


def curve_plot(times: Sequence[float], width: int, rows: int = 8) -> list[str]:
    """The cost of a forward pass by its number of tokens, one bar a line."""
    shown = times[:rows]
    bars = ("▇" * max(1, round(width * time / max(shown))) for time in shown)
    return [f"{n + 1:>2} {bar:<{width}} {shown[n] / shown[0]:.2f}×" for n, bar in enumerate(bars)]
