"""Draws `docs/performance.png` from the tables of `docs/performance.md`. Needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot

PAGE = Path(__file__).parent.parent / "docs/performance.md"
TARGETS = ["F16", "Q8_0", "Q4_K_M"]


def row(label: str) -> np.ndarray:
    """The first number in each cell of the table row that has this label."""
    line = next(line for line in PAGE.read_text().splitlines() if line.startswith(f"| {label} |"))
    return np.array([float(cell.split()[0]) for cell in line.split("|")[2:-1]])


def main() -> None:
    figure, (costs, gains) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for target in TARGETS:
        costs.plot(range(1, 9), [1, *row(f"1.7B {target}")[1:8]], "o-", label=target)
    costs.set(title="What a pass costs", xlabel="rows", ylabel="time over that of one row")
    costs.legend(frameon=False)
    ours = row("over plain decoding")
    for offset, name, colour, speedups in (
        (-0.27, "llama-server, defaults", "#b8bec8", ours / row("over llama-server's defaults")),
        (0, "llama-server, tuned", "#6f7785", ours / row("over llama-server, tuned")),
        (0.27, "localspec", "#2a6fdb", ours),
    ):
        bars = gains.bar(np.arange(len(TARGETS)) + offset, speedups, 0.25, color=colour, label=name)
        gains.bar_label(bars, fmt="%.2f")
    gains.set(title="Decoding speed over localspec's plain decoding", ymargin=0.12)
    gains.set_xticks(range(len(TARGETS)), TARGETS)
    gains.axhline(1, color="black", linewidth=0.6, zorder=0)
    gains.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
