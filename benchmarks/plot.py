"""Draws `docs/performance.png` from the JSON files of `benchmarks.targets`. Needs matplotlib."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {
    "llama-server, default flags": "#b8bec8",
    "llama-server, best flags raced": "#6f7785",
    "localspec": "#2a6fdb",
}


def speedups(trials: list[dict]) -> list[float]:
    """In the order of `COLOURS`."""
    means = {
        name: statistics.geometric_mean(
            t["timings"][name]["tokens_per_second"] / t["timings"]["plain"]["tokens_per_second"]
            for t in trials
        )
        for name in trials[0]["timings"]
        if name.startswith(("llama-server", "localspec"))
    }
    ours = means.pop("localspec")
    return [means["llama-server"], max(means.values()), ours]


def main() -> None:
    runs = {Path(path).stem: json.loads(Path(path).read_text()) for path in sys.argv[1:]}
    figure, (costs, gains) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for place, (name, run) in enumerate(runs.items()):
        curve = run["curves"][0][:8]
        costs.plot(range(1, 9), [time / curve[0] for time in curve], "o-", label=name)
        places = [place + offset for offset in (-0.27, 0, 0.27)]
        bars = gains.bar(places, speedups(run["trials"]), 0.25, color=COLOURS.values())
        gains.bar_label(bars, fmt="%.2f")
    costs.set(title="What a pass costs", xlabel="rows", ylabel="time over that of one row")
    costs.legend(frameon=False)
    gains.set(title="Decoding speed over localspec's plain decoding", ymargin=0.12)
    gains.set_xticks(range(len(runs)), list(runs))
    gains.axhline(1, color="black", linewidth=0.6, zorder=0)
    gains.legend(bars, COLOURS, frameon=False)
    figure.savefig(Path(__file__).parent.parent / "docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
