"""The check that times passes by their rows, and a prefill.

It times a model of a real one's shape if the device is quick enough for that, as a slice of the
model shows, and otherwise the slice. No pass is started that is expected to overrun the time.
"""

import math
import shutil
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from localspec.api.model import Model, engine_of
from localspec.doctor import models
from localspec.doctor.job import Job
from localspec.generated import weights
from localspec.generated.weights import ModelShape
from localspec.loading import hardware
from localspec.spec.shapes import SETTLING

_WHOLE = ModelShape("qwen3", 28, 2048, 6144, heads=16)
_SLICE = replace(_WHOLE, layers=1, vocabulary=4096)
_WHOLE_BYTES = 1100 * 10**6
# The whole's weights over the slice's, and the passes of one row that it takes to load and time it.
_RATIO, _PASSES_NEEDED = 29, 120
# The most telling sizes come first. A GPU has other kernels from 9 rows, and often from 17.
ROWS = (1, 4, 8, 2, 16, 32, 3, 6, 9, 12, 17, 24)
PREFILL = 512
_ROUNDS = 5


class PassTimer:
    """Passes after a prompt. `fits` expects a pass to cost no more for each row than any so far."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._slot = job, models.empty_slot(model)
        self._seen: dict[int, float] = {}

    def fits(self, rows: int, passes: int = 1, share: float = 1.0) -> bool:
        each = min((s * max(1, rows / n) for n, s in self._seen.items()), default=math.inf)
        return passes * each < share * self._job.seconds_left

    def timed(self, rows: int, outputs: int | None = None) -> float:
        held = len(self._slot.tokens)
        seconds = self.feed(rows, rows if outputs is None else outputs)
        self._slot.truncate(held)
        return seconds

    def feed(self, rows: int, outputs: int = 1) -> float:
        self._job.step(f"timing {rows} row{'s' * (rows > 1)}")
        began = time.perf_counter()
        self._slot.feed(range(300, 300 + rows), outputs)
        self._seen[rows] = seconds = time.perf_counter() - began
        return seconds


def measure(job: Job) -> str:
    models.start(job)
    models.require_device(job)
    with _load(job, "slice", _SLICE) as model:
        timer = PassTimer(job, model)
        whole_pass = _RATIO * min(timer.timed(1) for _ in range(SETTLING + 1))
        if reason := _against_whole(job, whole_pass):
            job.write(f"One layer of Qwen3-1.7B's shape and 4,096 tokens, since {reason}.", "")
            return f"One layer only: {_time(job, model)}"
    job.write("Random weights in Qwen3-1.7B's shape, Q4_K_M.", "")
    with _load(job, "whole", _WHOLE) as model:
        return _time(job, model)


def _load(job: Job, name: str, shape: ModelShape) -> Model:
    def write(path: Path) -> None:
        weights.write(path, shape)

    return models.load(job, job.device, models.written(job, name, write), context=1024)


def _against_whole(job: Job, whole_pass: float) -> str | None:
    gpu, there = models.gpu_of(job.device), models.path_of(job, "whole").exists()
    if _PASSES_NEEDED * whole_pass > job.seconds_left:
        return "the whole model would take too long"
    if not there and shutil.disk_usage(job.folder).free < 2 * _WHOLE_BYTES:
        return "the temporary folder has no room for the whole model"
    # The file may itself be in memory, and our kernels make a copy.
    if hardware.available_memory() < 2.5 * _WHOLE_BYTES or (gpu and gpu.free < 2 * _WHOLE_BYTES):
        return "too little memory is free for the whole model"
    return None


def _time(job: Job, model: Model) -> str:
    engine, timer = engine_of(model), PassTimer(job, model)
    # A GPU prepares a shape at its first passes, and then runs it quicker than a new one.
    warm_up = SETTLING if models.gpu_of(job.device) else 0
    timer.timed(1)
    if timer.fits(16, share=0.2):
        timer.timed(16, 1)
    held = next((n for n in (PREFILL, 256, 128, 64) if timer.fits(n, 1 + bool(warm_up), 0.4)), 16)
    if warm_up:
        timer.timed(held, 1)
    prefill = held / timer.feed(held)
    static_shapes: dict[int, float] = {}
    for rows in ROWS:
        if rows == 1 or timer.fits(rows, warm_up + 1):
            rounds = _ROUNDS if timer.fits(rows, warm_up + _ROUNDS, 0.15) or rows == 1 else 1
            times = [timer.timed(rows) for _ in range(warm_up + rounds)]
            static_shapes[rows] = statistics.median(times[warm_up:])
    sizes = sorted(static_shapes)
    job.write(
        f"Threads: {engine.target.settings.threads}. "
        f"A prefill of {held} tokens: {prefill:.0f} tokens/s. Milliseconds a pass after it:",
        "",
        "| Rows | " + " | ".join(map(str, sizes)) + " |",
        "|---|" + "--:|" * len(sizes),
        _row("Repeated", [static_shapes[rows] for rows in sizes]),
    )
    if warm_up and len(sizes) > 1 and 2 * sum(static_shapes.values()) < job.seconds_left:
        job.write(_row("After another size", [timer.timed(rows) for rows in sizes]))
    figures = [f"{1000 * static_shapes[1]:.1f} ms for 1 row"]
    figures += [f"{1000 * static_shapes[8]:.1f} for 8"] if 8 in static_shapes else []
    return f"{', '.join(figures)}; prefill {prefill:.0f} tokens/s."


def _row(title: str, times: Sequence[float]) -> str:
    return f"| {title} | " + " | ".join(f"{1000 * time:.1f}" for time in times) + " |"
