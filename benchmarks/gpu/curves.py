"""The stage that times passes by their rows."""

import statistics
import time

import localspec
from benchmarks.gpu import internals, pairs
from benchmarks.gpu.workplace import Workplace

ROWS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32)
_HELD = 300
# CUDA captures a graph at the second pass of a shape, and replays it from the third.
_WARM_UP = 3


def curves(slot, rows: tuple[int, ...], rounds: int) -> dict[str, list[float]]:
    """Median seconds, where each shape is repeated and where it changes at every pass."""
    text = list(range(300, 300 + _HELD + max(rows)))
    slot.feed(text[:_HELD], 0)

    def timed(count: int) -> float:
        began = time.perf_counter()
        slot.feed(text[_HELD:][:count], count)
        seconds = time.perf_counter() - began
        slot.truncate(_HELD)
        return seconds

    steady = [[timed(count) for _ in range(_WARM_UP + rounds)][_WARM_UP:] for count in rows]
    changing = zip(*([timed(count) for count in rows] for _ in range(rounds)), strict=True)
    timings = {"steady": steady, "changing": changing}
    return {way: list(map(statistics.median, each)) for way, each in timings.items()}


def run(place: Workplace, pair: str) -> None:
    rows, rounds = (ROWS[::3], 2) if place.small else (ROWS, 9)
    target, draft = pairs.paths(place, pair)
    print(f"## Cost curves: {target.stem}\n\nMilliseconds a pass, after {_HELD} tokens.\n")
    print("| Rows | Shape |", *(f"{count} |" for count in rows))
    print("|---|---|" + "--:|" * len(rows))
    with pairs.new_home(), localspec.load(target, draft, context=4096) as model:
        for path, slot, where in zip(
            (target, draft), internals.slots(model), internals.places(model), strict=True
        ):
            for way, times in curves(slot, rows, rounds).items():
                print(f"| {path.stem} on {where} | {way} |", *(f"{t * 1e3:.2f} |" for t in times))
