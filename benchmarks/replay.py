"""Runs the real loop and planner against recordings and a cost curve. Its figures are simulated.

A recording knows only the true path. Below a wrong guess, a draft is given its logits for the
same position on that path, and the target's rows are empty.
"""

import argparse
import json
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import recording
from benchmarks.recording import Recording, Row
from localspec.backend.interface import MAX_BRANCHES, MAX_ROWS, Logits, SeqBatch
from localspec.engine.lane import DecodeOutput, Lane
from localspec.engine.model_runner import ModelRunner
from localspec.options import RequestOptions, Speculation, request_options
from localspec.sampling.request import Request
from localspec.sampling.sampler import Sampler
from localspec.spec.controller import SpecController
from localspec.spec.cost_curve import CostCurve
from localspec.spec.proposers.draft_model import DraftModelProposer
from localspec.spec.proposers.ngram import NgramProposer
from localspec.spec.shapes import ShapeBucket
from localspec.spec.stats import ProposerStats

Curve = list[float]


def shaped(first: float, points: dict[int, float]) -> Curve:
    return [float(first * np.interp(n, [*points], [*points.values()])) for n in range(1, 33)]


# The target, a middle draft and a small one, over one row of the target, which takes 20 ms. Up to
# three rows the first follows llama.cpp's pull request 5625. Its plateaus end where llama.cpp's
# few-row kernels change. Their heights, the second shape and the drafts' costs are assumptions.
_CUDA = {
    1: 1,
    2: 1.07,
    3: 1.12,
    4: 1.25,
    8: 1.3,
    9: 1.5,
    16: 1.55,
    17: 1.8,
    24: 1.85,
    25: 2.3,
    32: 2.4,
}
_METAL = {1: 1, 2: 1.3, 3: 1.6, 8: 1.7, 9: 2.5, 16: 2.6, 17: 3.6, 32: 3.9}
GPU_PASS = 0.02
GPUS = {
    "CUDA-like": [shaped(GPU_PASS * cost, _CUDA) for cost in (1.0, 0.25, 0.12)],
    "Metal-like": [shaped(GPU_PASS * cost, _METAL) for cost in (1.0, 0.25, 0.12)],
}
# Assumed: the seconds that a GPU's first pass of a shape takes longer, and its second.
_NEW_SHAPE = (0.003, 0.001)


class Recorded:
    """A `Context` and its `Lender`, which looks its logits up and charges each pass by the curve.

    `model` is the draft model that it serves, if any. `own` is Python's time for a step, by the
    rows of this pass. A `gpu` also charges for a change of shape.
    """

    size, max_rows, chunk = 1 << 20, MAX_ROWS, 128
    branches, can_seq_rm, recurrent, static_shapes = MAX_BRANCHES, True, False, False

    def __init__(self, curve: Curve, vocabulary_size: int, gpu: bool) -> None:
        self.curve, self.vocabulary_size, self._gpu = curve, vocabulary_size, gpu
        self.seconds = 0.0
        self.own: Curve = [0.0]
        self.shapes: list[object] = []
        self.model: DraftModelProposer | None = None
        self.playing: dict[tuple[int, ...], tuple[Recording, list[Row]]] = {}

    def run(self, parts: Sequence[SeqBatch]) -> list[Logits]:
        rows = sum(len(part.tokens) for part in parts)
        self.seconds += cost(self.curve, rows) + self.own[min(rows, len(self.own)) - 1]
        self.shapes.append(shape := [_shape(part) for part in parts])
        for back, seconds in enumerate(_NEW_SHAPE if self._gpu else (), start=2):
            if self.shapes[-back:][0] != shape:
                self.seconds += seconds
                break
        return [part.slot.look_up(part) for part in parts]

    def reuse(self) -> float:
        """The share of the passes that had the shape of the one before."""
        return sum(map(operator.eq, self.shapes, [None, *self.shapes])) / max(1, len(self.shapes))

    def take(
        self, text: Sequence[int], label: str | None, salt: str | None = None
    ) -> "RecordedSlot":
        prompt = next(prompt for prompt in self.playing if prompt == tuple(text[: len(prompt)]))
        return RecordedSlot(self, *self.playing[prompt])

    def ensure_free(self, cells: int) -> bool:
        return True

    def release(self, slot: "RecordedSlot") -> None:
        """Nothing is kept."""


def _shape(part: SeqBatch) -> tuple[int, int, int]:
    leaves = len(part.tokens) - len(set(part.parents)) + 1 if part.parents else 1
    sequences = len(part.tokens) - part.trunk + 1 if part.trunk else leaves
    return len(part.tokens), part.outputs, sequences


class RecordedSlot:
    def __init__(self, context: Recorded, take: Recording, rows: list[Row]) -> None:
        self.tokens: list[int] = []
        self._context, self._take, self._rows = context, take, rows

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Logits:
        return self._context.run([SeqBatch(self, tokens, outputs)])[0]

    def keep(self, path: Sequence[int]) -> None:
        self.tokens += [self._tree[row] for row in path]

    def truncate(self, length: int) -> list[int]:
        del self.tokens[length:]
        return []

    def checkpoint(self, lasting: bool) -> None:
        """A recording can be cut anywhere."""

    def look_up(self, part: SeqBatch) -> Logits:
        followers = self._context.model.followers if self._context.model else []
        skipped = sum(follower.skipped() for follower in followers if follower.slot is self)
        at = [len(self.tokens) + skipped - len(self._take.prompt) + 1]
        if part.parents:
            self._tree = part.tokens
            for token, parent in zip(part.tokens[1:], part.parents[1:], strict=True):
                right = at[parent] >= 0 and self._take.reply[at[parent] :][:1] == [token]
                at.append(at[parent] + 1 if right else -1)
        else:
            self.tokens += part.tokens
            at = [at[0] + len(part.tokens) - back for back in range(part.outputs, 0, -1)]
        logits = np.full((len(at), self._context.vocabulary_size), -np.inf, np.float32)
        for row, position in enumerate(at):
            if 0 <= position < len(self._rows):
                logits[row, self._rows[position][0]] = self._rows[position][1]
        return logits


class RecordedSampler(Sampler):
    """Gives the recorded tokens, whatever rounding does to the recorded logits."""

    def __init__(self, options: RequestOptions, take: Recording) -> None:
        super().__init__(options, take.vocabulary_size)
        self._reply = iter(take.reply)

    def draw(self, logits: Logits) -> int:
        return next(self._reply)


@dataclass(frozen=True)
class Variant:
    """`drafts` counts from the smallest."""

    speculation: Speculation = "auto"
    drafts: int = 1
    lookup: bool = True
    trees: bool = True
    calibrated: bool = True
    static_shapes: bool = True
    useless: bool = False


ABLATION = {
    "everything, one draft": Variant(),
    "no trees": Variant(trees=False),
    "no lookup": Variant(lookup=False),
    "no draft model": Variant(drafts=0),
    "no online calibration": Variant(calibrated=False),
    "no steady shapes": Variant(static_shapes=False),
    "two drafts in cascade": Variant(drafts=2),
    "a useless draft": Variant(useless=True),
    "a useless draft and no lookup": Variant(useless=True, lookup=False),
    **{f"fixed chain of {k}": Variant(speculation=k) for k in (1, 3, 5)},
}


def cost(curve: Curve, rows: int) -> float:
    return curve[rows - 1] if rows <= len(curve) else curve[-1] * rows / len(curve)


class Uncalibrated(ProposerStats):
    trust = 1.0


class Stage:
    """A pair or cascade of recorded models under the real loop. `believed` is the target's curve
    as the planner first takes it to be."""

    def __init__(
        self,
        curves: list[Curve],
        variant: Variant,
        size: int,
        believed: Curve | None = None,
        gpu: bool = False,
    ) -> None:
        self.variant, self.target = variant, Recorded(curves[0], size, gpu)
        self.drafts = [Recorded(curve, size, gpu) for curve in curves[:0:-1][: variant.drafts]]
        record = ProposerStats if variant.calibrated else Uncalibrated
        records = [record(NgramProposer())] if variant.lookup else []
        for context in self.drafts:
            context.model = DraftModelProposer("the draft", context, context, self.clock, size)
            width = ShapeBucket() if gpu and variant.static_shapes else None
            records.append(record(context.model, CostCurve([*context.curve, 0, 0]), width=width))
        self.target.static_shapes = gpu and variant.static_shapes
        self.target.branches *= variant.trees
        curve = CostCurve([*(believed or curves[0]), 0, 0])
        self.spec_controller = SpecController(self.target, curve, records, ())

    def clock(self) -> float:
        return self.target.seconds + sum(context.seconds for context in self.drafts)

    def steps(self, *takes: Recording) -> Iterator[list[DecodeOutput]]:
        """Decodes the takes together, and gives each pass's results."""
        lanes = []
        for take in takes:
            said = [take.rows[0], *take.rows[:0:-1]]
            if self.variant.useless:  # As sure of itself as ever, but of other tokens.
                size = take.vocabulary_size
                said[1] = [
                    ([(i + size // 2) % size for i in ids], logits) for ids, logits in said[1]
                ]
            for context, rows in zip((self.target, *self.drafts), said, strict=False):
                context.playing[tuple(take.prompt)] = take, rows
            given = {"temperature": take.temperature, "seed": take.seed}
            options = request_options(given | {"speculation": self.variant.speculation})
            limit = len(take.prompt) + len(take.reply)
            request = Request(list(take.prompt), limit, options, RecordedSampler(options, take))
            lanes.append(Lane(request, self.target.take(take.prompt, None)))
        decoder = ModelRunner(self.target, self.target, self.spec_controller, (), self.clock)
        while running := [lane for lane in lanes if lane.request.remaining]:
            results = list(decoder.step(running, MAX_ROWS).values())
            for error in (result for result in results if isinstance(result, BaseException)):
                raise error
            if verified := [result for result in results if isinstance(result, DecodeOutput)]:
                yield verified
        for lane in lanes:
            lane.close()


def simulate(
    takes: list[Recording], stage: Stage, own: Sequence[float] = (0.0, 0.0, 0.0)
) -> list[float]:
    """Each recording's decoding speed over plain decoding's.

    `own` is Python's time for a plain step, and with speculation for one of 1 row and of 8.
    """
    plain, idle, full = own
    stage.target.own = [idle + (full - idle) * row / 7 for row in range(MAX_ROWS)]
    seconds = ([step.seconds for [step] in stage.steps(take)] for take in takes)
    return [
        (len(take.reply) - 1) * (stage.target.curve[0] + plain) / sum(spent[1:])
        for take, spent in zip(takes, seconds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+", help="made with two drafts")
    parser.add_argument("--curves", type=Path, help="JSON: {CPU: [target, middle, small]}")
    parser.add_argument(
        "--own", type=float, nargs=3, default=[0, 0, 0], help="the ms from benchmarks.overhead"
    )
    arguments = parser.parse_args()
    takes = [t for path in arguments.recordings for t in recording.load(path) if len(t.reply) > 1]
    machines = (json.loads(arguments.curves.read_text()) if arguments.curves else {}) | GPUS
    print("| Simulated: mean (worst; reuse by target, draft) |", " | ".join(machines), "|")
    for name, variant in ABLATION.items():
        print(f"| {name} |", end="")
        for machine, curves in machines.items():
            stage = Stage(curves, variant, takes[0].vocabulary_size, gpu=machine in GPUS)
            speedups = simulate(takes, stage, [ms / 1000 for ms in arguments.own])
            reuse = ", ".join(f"{each.reuse():.0%}" for each in (stage.target, *stage.drafts[:1]))
            print(
                f" {statistics.geometric_mean(speedups):.2f} ({min(speedups):.2f}; {reuse}) |",
                end="",
            )
        print()


if __name__ == "__main__":
    main()
