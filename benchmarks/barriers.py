"""Counts the barriers and the serial work of a pass on 16 threads, with no need of 16 cores.

It builds the kernels with a team that runs every task on one thread and notes its processor time.
Those times are then dealt out to simulated cores, which share no memory bus and no cache.
"""

import argparse
import ctypes
import heapq
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np

import localspec
from localspec.backend.kernels import library
from localspec.generated.weights import Shape, write
from scripts import kernels, native, toolchain
from scripts.source import ROOT, digest
from tests.support.slots import target_slot

THREADS, ROWS, LAYERS = 16, (1, 8, 32), 2
# The speeds of the cores.
PROCESSORS = {"equal": [1.0] * 16, "mixed": [1.0] * 8 + [0.4] * 8}
# Assumed, for a few cache lines to go to another core and back.
BARRIER_SECONDS = 2e-6
SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49_152, format="q4_0"),
    "SmolLM2-1.7B": Shape("llama", 24, 2048, 8192, 32, 32, 64, 49_152),
    "Qwen3-8B": Shape("qwen3", 36, 4096, 12288),
}


@dataclass(frozen=True)
class Stage:
    """The leader's work alone, and then tasks up to a barrier. A graph's last has no tasks."""

    serial: float
    tasks: np.ndarray


def build() -> Path:
    """The kernels, with `barriers.cpp` in the place of `ops/team.cpp`."""
    own, unit = Path(__file__).with_suffix(".cpp"), kernels.unit
    key = digest(native.sources_digest("kernels"), own.read_text("utf-8"))

    def replacing(source: Path, *flags: str) -> toolchain.Unit:
        return unit(own if source.name == "team.cpp" else source, *flags)

    if not ((folder := ROOT / f"build/barriers-{key}") / native.RECORD).exists():
        with mock.patch.object(kernels, "unit", replacing):
            native.build("kernels", folder, toolchain.find())
    return folder


def taken_stages() -> list[Stage]:
    notes, stages, at = np.empty(1 << 22), [], 0
    take = library.load().localspec_take_notes
    count = take(ctypes.c_void_p(notes.ctypes.data), ctypes.c_size_t(len(notes)))
    while at < count:
        end = at + 2 + int(notes[at + 1])
        stages.append(Stage(notes[at], notes[at + 2 : end].copy()))
        at = end
    return stages


def stages_of(slot, held: int, rows: int) -> list[Stage]:
    """Each time is the least of several passes, after one that warms up."""
    passes = []
    for _ in range(6):
        slot.truncate(held)
        taken_stages()
        slot.feed(list(range(300, 300 + rows)), rows)
        passes.append(taken_stages())
    return [
        Stage(min(each.serial for each in same), np.min([each.tasks for each in same], axis=0))
        for same in zip(*passes[1:], strict=True)
    ]


def simulated_seconds(stages: list[Stage], speeds: list[float]) -> float:
    """The leader is the first core. A core that is free takes the next task, however slow it is."""
    total = 0.0
    for stage in stages:
        free = [(0.0, core) for core in range(len(speeds))]
        for seconds in stage.tasks:
            at, core = free[0]
            heapq.heapreplace(free, (at + seconds / speeds[core], core))
        total += stage.serial / speeds[0] + max(free)[0] + BARRIER_SECONDS
    return total


def describe(stages: list[Stage]) -> str:
    shared = [stage.tasks for stage in stages if len(stage.tasks)]
    serial = sum(stage.serial for stage in stages)
    work = serial + sum(tasks.sum() for tasks in shared)
    figures = [
        f"{len(stages) - len(shared)} graphs",
        f"{len(shared)} barriers ({sum(len(tasks) < THREADS for tasks in shared)} of few tasks)",
        f"{1000 * work:.1f} ms of work, {serial / work:.1%} serial",
    ]
    for name, speeds in PROCESSORS.items():
        seconds = simulated_seconds(stages, speeds)
        figures.append(f"{name} {1000 * seconds:.2f} ms, {work / sum(speeds) / seconds:.0%} busy")
    return "; ".join(figures)


def measure(name: str, lengths: list[int]) -> None:
    """The model is cut down to a few layers, and its vocabulary in proportion."""
    shape = SHAPES[name]
    shape = replace(shape, layers=LAYERS, vocabulary=shape.vocabulary * LAYERS // shape.layers)
    options = {"threads": THREADS, "context": max(lengths) + max(ROWS), "gpu_layers": 0}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOCALSPEC_HOME"] = folder
        with localspec.load(write(Path(folder, "model.gguf"), shape), None, **options) as model:
            slot = target_slot(model)
            for held in sorted(lengths):
                slot.feed([300 + at % 2000 for at in range(len(slot.tokens), held)], 0)
                for rows in ROWS:
                    figures = describe(stages_of(slot, held, rows))
                    print(f"{name}, {held} tokens, {rows} rows: {figures}", flush=True)
                slot.truncate(held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--context", type=int, nargs="+", default=[200, 2000])
    arguments = parser.parse_args()
    os.environ["LOCALSPEC_KERNELS_FOLDER"] = str(build())
    for name in arguments.shapes:
        measure(name, arguments.context)


if __name__ == "__main__":
    main()
