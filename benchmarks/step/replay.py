"""Replays recordings on the cost curves of several devices. Its figures are simulated."""

import argparse
import json
import statistics
from pathlib import Path

from tests.support.replay import GPUS, Recording, Replay, Variant, shaped

# A Q4_K_M SmolLM2-1.7B as docs/performance.md has it, extended in a line beyond 16 tokens. The
# draft models' passes are taken to cost as the 135M's do, and the 360M's 2.2 times as much.
_CPUS = {
    "VNNI": ({1: 48, 2: 49, 4: 54, 8: 75, 16: 113, 32: 189}, {1: 8.5, 4: 9.7, 8: 11.7, 32: 26.4}),
    "AVX2": ({1: 36, 2: 43, 4: 67, 8: 115, 16: 207, 32: 391}, {1: 5.5, 4: 8.5, 8: 14, 32: 50}),
}
DEVICES = {
    name: [shaped(0.001, target), shaped(0.0022, draft), shaped(0.001, draft)]
    for name, (target, draft) in _CPUS.items()
} | GPUS
VARIANTS = {
    "The default, with one draft model": Variant(),
    "The same, counting its prefill of the prompt": Variant(counts_prefill=True),
    "No static shapes": Variant(static_shapes=False),
    "No trees": Variant(trees=False),
    "No lookup": Variant(lookup=False),
    "No draft model": Variant(drafts=0),
    "Two draft models in cascade": Variant(drafts=2),
    "A fixed chain of 3": Variant(speculation=3),
    "A draft model that is sure and always wrong": Variant(useless=True),
    "The same, and no lookup": Variant(useless=True, lookup=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="from benchmarks.step.recording, two drafts")
    parser.add_argument(
        "--own", type=float, nargs=3, default=[0, 0, 0], help="the ms of benchmarks.step.overhead"
    )
    arguments = parser.parse_args()
    recordings = [Recording(**fields) for fields in json.loads(arguments.recordings.read_bytes())]
    recordings = [each for each in recordings if len(each.reply) > 1]
    print("| Simulated: mean (worst; reuse by target, draft) |", " | ".join(DEVICES), "|")
    for name, variant in VARIANTS.items():
        cells = []
        for device, curves in DEVICES.items():
            replay = Replay(curves, variant, recordings[0].vocabulary_size, gpu=device in GPUS)
            speedups = replay.speedups(recordings, [ms / 1000 for ms in arguments.own])
            reuse = ", ".join(f"{each.reuse():.0%}" for each in (replay.target, *replay.drafts[:1]))
            cells.append(
                f"{statistics.geometric_mean(speedups):.2f} ({min(speedups):.2f}; {reuse})"
            )
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
