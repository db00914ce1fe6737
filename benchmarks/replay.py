"""Runs the real loop and planner against recordings and a cost curve. Its figures are simulated.

A recording knows only the true path. Below a wrong guess, a draft is given its logits for the
same position on that path, and the target's rows are empty.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import recording
from benchmarks.recording import Recording, Row
from localspec.decoding.chances import PRIORS, Chances
from localspec.decoding.context import MAX_LEAVES, MAX_ROWS, Logits
from localspec.decoding.curve import CostCurve
from localspec.decoding.loop import Decoder
from localspec.decoding.request import Request, Verified
from localspec.decoding.sampler import Sampler
from localspec.decoding.speculator import Speculator
from localspec.drafters.lookup import Lookup
from localspec.drafters.model import DraftModel
from localspec.drafters.successors import Successors
from localspec.interrupt import Interrupt
from localspec.options import Options, Speculation

Curve = list[float]


def shaped(first: float, points: dict[int, float]) -> Curve:
    return [float(first * np.interp(n, [*points], [*points.values()])) for n in range(1, 33)]


# The target, a middle draft and a small one. CUDA's first 8 rows follow llama.cpp's pull request
# 5625; its later rows, the Metal-like shape and the drafts' costs are assumptions.
_CUDA = {1: 1, 2: 1.07, 3: 1.12, 4: 1.28, 8: 1.72, 16: 2.0, 32: 2.4}
_METAL = {1: 1, 2: 1.45, 3: 1.85, 4: 2.1, 8: 3.4, 16: 3.9, 32: 4.3}
MACHINES = {
    "CUDA-like": [shaped(cost, _CUDA) for cost in (1.0, 0.25, 0.12)],
    "Metal-like": [shaped(cost, _METAL) for cost in (1.0, 0.25, 0.12)],
}


class Recorded:
    """A `Context` that looks its logits up, and charges each pass by the curve."""

    size, max_rows, max_leaves, chunk, recurrent = 1 << 20, MAX_ROWS, MAX_LEAVES, 128, False

    def __init__(self, curve: Curve, vocabulary_size: int) -> None:
        self.tokens: list[int] = []
        self.seconds = 0.0
        self.vocabulary_size = vocabulary_size
        self.skipped: Callable[[], int] = int
        self._curve = curve

    def play(self, take: Recording, rows: list[Row]) -> None:
        self._take, self._rows = take, rows

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Logits:
        self.tokens += tokens
        end = len(self.tokens) + self.skipped() - len(self._take.prompt) + 1
        return self._pass(len(tokens), list(range(end - outputs, end)))

    def feed_tree(self, tokens: Sequence[int], parents: Sequence[int]) -> Logits:
        self._tree = tokens
        at = [len(self.tokens) - len(self._take.prompt) + 1]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            right = at[parent] >= 0 and self._take.reply[at[parent]] == token
            at.append(at[parent] + 1 if right else -1)
        return self._pass(len(tokens), at)

    def keep(self, path: Sequence[int]) -> None:
        self.tokens += [self._tree[row] for row in path]

    def truncate(self, length: int) -> list[int]:
        del self.tokens[length:]
        return []

    def watch(self, interrupt: Interrupt) -> None:
        """Nothing interrupts a replay."""

    def recover(self) -> None:
        """No pass is left unfinished."""

    def checkpoint(self, lasting: bool) -> None:
        """A recording can be cut anywhere."""

    def _pass(self, rows: int, positions: list[int]) -> Logits:
        self.seconds += cost(self._curve, rows)
        logits = np.full((len(positions), self.vocabulary_size), -np.inf, np.float32)
        for row, position in enumerate(positions):
            if 0 <= position < len(self._rows):
                logits[row, self._rows[position][0]] = self._rows[position][1]
        return logits


class RecordedSampler(Sampler):
    """Gives the recorded tokens, whatever rounding does to the recorded logits."""

    def __init__(self, options: Options, take: Recording) -> None:
        super().__init__(options, take.vocabulary_size)
        self._reply = iter(take.reply)

    def draw(self, logits: Logits) -> int:
        return next(self._reply)


@dataclass(frozen=True)
class Variant:
    """`drafts` counts from the smallest; `free` names the free drafters that are kept."""

    speculation: Speculation = "auto"
    drafts: int = 1
    free: tuple[str, ...] = ("lookup", "successors")
    leaves: int = MAX_LEAVES
    rate: float | None = None


ABLATION = {
    "everything, one draft": Variant(),
    "no trees": Variant(leaves=1),
    "no successors": Variant(free=("lookup",)),
    "no lookup": Variant(free=("successors",)),
    "draft model alone": Variant(free=()),
    "no draft model": Variant(drafts=0),
    "no online learning": Variant(rate=0.0),
    "two drafts in cascade": Variant(drafts=2),
    **{f"fixed chain of {k}": Variant(speculation=k) for k in (1, 3, 5)},
}


def cost(curve: Curve, rows: int) -> float:
    return curve[rows - 1] if rows <= len(curve) else curve[-1] * rows / len(curve)


def simulate(
    takes: list[Recording], curves: list[Curve], variant: Variant, chances: Chances | None = None
) -> list[float]:
    """Each recording's decoding speed over plain decoding's."""
    size = takes[0].vocabulary_size
    target = Recorded(curves[0], size)
    contexts, drafts = [], []
    for curve in curves[len(curves) - variant.drafts :]:
        contexts.append(context := Recorded(curve, size))
        drafts.append(draft := DraftModel("draft", context, CostCurve([*curve, 0, 0]), size))
        context.skipped = draft.skipped
    speculator = Speculator(target, CostCurve([*curves[0], 0, 0]), drafts, ())
    speculator.free = [drafter for drafter in speculator.free if drafter.name in variant.free]
    speculator.max_leaves = variant.leaves
    speculator.chances = chances or (Chances() if variant.rate is None else Chances(variant.rate))
    speedups = []
    for take in takes:
        target.play(take, take.rows[0])
        for context, rows in zip(contexts[::-1], take.rows[::-1], strict=False):
            context.play(take, rows)
        speculator.forget_text()
        options = Options(take.temperature, seed=take.seed, speculation=variant.speculation)
        limit = len(take.prompt) + len(take.reply)
        request = Request(list(take.prompt), limit, options, RecordedSampler(options, take))
        clock = [
            target.seconds + speculator.draft_seconds - speculator.draft_prompt_seconds
            for step in Decoder(target, speculator, ()).steps(request)
            if isinstance(step, Verified)
        ]
        speedups.append((len(take.reply) - 1) * curves[0][0] / (clock[-1] - clock[0]))
    return speedups


def ceiling(take: Recording, curves: list[Curve]) -> float:
    """The speed-up of chains from the same drafters' first guesses, with perfect foresight."""
    text, free = list(take.prompt), []
    lookup, successors = Lookup(), Successors()
    lookup.begin(text)
    successors.begin(text)
    for token, (ids, scores) in zip(take.reply, take.rows[0], strict=True):
        lookup.advance()
        free.append(
            any(said and said[0][0] == token for said in (lookup.guess(()), successors.guess(())))
        )
        logits = np.full(take.vocabulary_size, -np.inf, np.float32)
        logits[ids] = scores
        successors.remember(tuple(text[-2:]), logits)
        text.append(token)
    count = len(take.reply)
    least = [0.0] * (count + 1)
    for start in range(count - 1, 0, -1):
        plans, drafting = [], 0.0
        for rows in range(1, min(len(curves[0]), count - start) + 1):
            plans.append(drafting + curves[0][rows - 1] + least[start + rows])
            at = start + rows - 1
            if not free[at] and take.rows[-1][at][0][0] != take.reply[at]:
                break
            drafting += 0.0 if free[at] else curves[-1][0]
        least[start] = min(plans)
    return (count - 1) * curves[0][0] / least[1]


def fit(takes: list[Recording], curves: list[Curve]) -> None:
    """Rewrites `priors.json` by learning from the recordings at a falling rate."""
    for epoch, rate in enumerate((0.03, 0.02, 0.02, 0.01, 0.005, 0.002)):
        for drafts in (2, 1):
            chances = Chances(rate)
            order = np.random.default_rng(epoch).permutation(len(takes))
            simulate([takes[i] for i in order], curves, Variant(drafts=drafts), chances)
            rows = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in chances.as_priors().items())
            PRIORS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+", help="made with two drafts")
    parser.add_argument("--curves", type=Path, help="JSON: {machine: [target, middle, small]}")
    parser.add_argument(
        "--fit",
        action="store_true",
        help="learn the chances' starting weights, on the first machine",
    )
    arguments = parser.parse_args()
    takes = [t for path in arguments.recordings for t in recording.load(path) if len(t.reply) > 1]
    machines = (json.loads(arguments.curves.read_text()) if arguments.curves else {}) | MACHINES
    if arguments.fit:
        fit(takes, next(iter(machines.values())))
        return
    print("| Simulated |", " | ".join(machines), "|")
    for name, variant in ABLATION.items():
        speedups = (simulate(takes, curves, variant) for curves in machines.values())
        print(f"| {name} |", *(f"{statistics.geometric_mean(each):.2f} |" for each in speedups))
    ceilings = ([ceiling(take, curves) for take in takes] for curves in machines.values())
    print("| ceiling |", *(f"{statistics.geometric_mean(each):.2f} |" for each in ceilings))


if __name__ == "__main__":
    main()
