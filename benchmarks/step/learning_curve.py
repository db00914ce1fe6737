"""This script plots the acceptance of distilled heads against their minutes, as SVG."""

import argparse
import html
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from localspec_registry import library
from localspec_registry.metadata.distilled import DistillRecord
from localspec_registry.pairing import distilled

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 720, 360, 60, 20, 700, 310
_COLOURS = ("#1f6fb2", "#c2571a", "#3a8a4d")


def elements(records: Sequence[DistillRecord]) -> Iterator[str]:
    longest = max(record.minutes for record in records)
    highest = math.ceil(10 * max(record.acceptance for record in records)) / 10
    tick = next(step for step in (1, 2, 5, 10, 30, 60, 240) if longest / step <= 10)

    def x(minutes: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * minutes / longest, 1)

    def y(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * share / highest, 1)

    def text(at_x: float, at_y: float, words: object, anchor: str, colour: str = "#333") -> str:
        place = f'x="{at_x}" y="{at_y}" text-anchor="{anchor}" fill="{colour}"'
        return f"<text {place}>{html.escape(str(words))}</text>"

    yield f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
    for tenth in range(round(10 * highest) + 1):
        yield f'<path d="M{_LEFT} {y(tenth / 10)}H{_RIGHT}" stroke="#ddd"/>'
        yield text(_LEFT - 8, y(tenth / 10) + 4, f"{10 * tenth}%", "end")
    for minutes in range(0, int(longest) + 1, tick):
        yield text(x(minutes), _BOTTOM + 18, minutes, "middle")
    title = "How often the first guess is right on held-out text, by the minutes of the run"
    yield text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, title, "middle")
    for number, (record, colour) in enumerate(zip(records, _COLOURS, strict=False)):
        points = " ".join(f"{x(minutes)},{y(share)}" for minutes, share in record.curve)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        label = f"{record.target}: {record.acceptance:.0%}, from {record.tokens:,} tokens"
        yield text(_RIGHT - 8, _BOTTOM - 36 + 20 * number, label, "end", colour)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("heads", nargs="+", help=f"up to {len(_COLOURS)} names or files")
    arguments = parser.parse_args()
    records = [distilled.record_of(library.resolve(name)) for name in arguments.heads]
    if not all(records):
        sys.exit("Name only heads that `localspec distill` has made.")
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    lines = [f'{start} font-family="sans-serif" font-size="13">']
    lines += [*elements(list(filter(None, records))), "</svg>\n"]
    arguments.output.write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    main()
