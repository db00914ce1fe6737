"""The passes check times a prefill, and forward passes by their number of tokens.

It first times one layer of a real model's shape. If that shows that the device is quick enough, it
times the whole model instead. It starts no forward pass that it expects to overrun its time.
"""

import math
import shutil
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from localspec.api.model import Model, engine_of
from localspec.doctor import models
from localspec.doctor.job import Job
from localspec.generated import weights
from localspec.generated.weights import ModelShape
from localspec.loading import hardware
from localspec.spec.shapes import WARM_UP_PASSES

_WHOLE = ModelShape("qwen3", 28, 2048, 6144, heads=16)
_ONE_LAYER = replace(_WHOLE, layers=1, vocabulary=4096)
_WHOLE_BYTES = 1100 * 10**6
# The whole model has this many times the weights of the one-layer model.
_WEIGHT_RATIO = 29
# Loading and timing it takes about as long as this many one-token passes.
_PASSES_NEEDED = 120
# The most useful sizes come first. A GPU has other kernels from 9 tokens, and often from 17.
BATCH_SIZES = (1, 4, 8, 2, 16, 32, 3, 6, 9, 12, 17, 24)
PREFILL_TOKENS = 512
_ROUNDS = 5


class PassTimer:
    """A PassTimer times forward passes on one sequence, and predicts how long others will take."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._sequence = job, models.empty_sequence(engine_of(model).target)
        self._seconds: dict[int, float] = {}

    def fits(self, n_tokens: int, passes: int = 1, share: float = 1.0) -> bool:
        """Returns whether the passes should take less than that share of the time left."""
        # A larger pass costs no more for each token than a smaller one, and no less in all.
        bounds = [seconds * max(1, n_tokens / size) for size, seconds in self._seconds.items()]
        return passes * min(bounds, default=math.inf) < share * self._job.seconds_left

    def timed(self, n_tokens: int, outputs: int | None = None) -> float:
        """Times a forward pass, and then removes its tokens from the KV cache."""
        n_past = len(self._sequence.tokens)
        seconds = self.feed(n_tokens, n_tokens if outputs is None else outputs)
        self._sequence.truncate(n_past)
        return seconds

    def feed(self, n_tokens: int, outputs: int = 1) -> float:
        self._job.step("timing 1 row" if n_tokens == 1 else f"timing {n_tokens} rows")
        began = time.perf_counter()
        self._sequence.feed(range(300, 300 + n_tokens), outputs)
        self._seconds[n_tokens] = seconds = time.perf_counter() - began
        return seconds


def measure(job: Job) -> str:
    models.start_llama_cpp(job)
    models.require_device(job)
    with _load(job, "slice", _ONE_LAYER) as model:
        timer = PassTimer(job, model)
        whole_pass = _WEIGHT_RATIO * min(timer.timed(1) for _ in range(WARM_UP_PASSES + 1))
        if reason := _why_not_whole(job, whole_pass):
            job.write(f"One layer of Qwen3-1.7B's shape and 4,096 tokens, since {reason}.", "")
            return f"One layer only: {_time(job, model)}"
    job.write("Random weights in Qwen3-1.7B's shape, Q4_K_M.", "")
    with _load(job, "whole", _WHOLE) as model:
        return _time(job, model)


def _load(job: Job, name: str, shape: ModelShape) -> Model:
    path = models.ensure_model(job, name, lambda path: weights.write(path, shape))
    return models.load(job, job.device, path, context=1024)


def _why_not_whole(job: Job, whole_pass: float) -> str | None:
    gpu, exists = models.gpu_of(job.device), models.path_of(job, "whole").exists()
    if _PASSES_NEEDED * whole_pass > job.seconds_left:
        return "the whole model would take too long"
    if not exists and shutil.disk_usage(job.folder).free < 2 * _WHOLE_BYTES:
        return "the temporary folder has no room for the whole model"
    # The file may itself be in memory, and our kernels make a copy.
    if hardware.available_memory() < 2.5 * _WHOLE_BYTES or (gpu and gpu.free < 2 * _WHOLE_BYTES):
        return "too little memory is free for the whole model"
    return None


def _time(job: Job, model: Model) -> str:
    engine, timer = engine_of(model), PassTimer(job, model)
    # A GPU captures a graph in the first passes of a batch shape, and is quicker after them.
    warm_up = WARM_UP_PASSES if models.gpu_of(job.device) else 0
    timer.timed(1)
    if timer.fits(16, share=0.2):
        timer.timed(16, 1)
    n_prefills, lengths = 2 if warm_up else 1, (PREFILL_TOKENS, 256, 128, 64)
    n_prompt = next((n for n in lengths if timer.fits(n, n_prefills, 0.4)), 16)
    if warm_up:
        timer.timed(n_prompt, 1)
    prefill = n_prompt / timer.feed(n_prompt)
    repeated: dict[int, float] = {}
    for n_tokens in BATCH_SIZES:
        if n_tokens == 1 or timer.fits(n_tokens, warm_up + 1):
            rounds = (
                _ROUNDS if timer.fits(n_tokens, warm_up + _ROUNDS, 0.15) or n_tokens == 1 else 1
            )
            times = [timer.timed(n_tokens) for _ in range(warm_up + rounds)]
            repeated[n_tokens] = statistics.median(times[warm_up:])
    sizes = sorted(repeated)
    job.write(
        f"Threads: {engine.target.settings.threads}. "
        f"A prefill of {n_prompt} tokens: {prefill:.0f} tokens/s. Milliseconds a pass after it:",
        "",
        "| Rows | " + " | ".join(map(str, sizes)) + " |",
        "|---|" + "--:|" * len(sizes),
        _row("Repeated", [repeated[n_tokens] for n_tokens in sizes]),
    )
    if warm_up and len(sizes) > 1 and 2 * sum(repeated.values()) < job.seconds_left:
        job.write(_row("After another size", [timer.timed(n_tokens) for n_tokens in sizes]))
    figures = [f"{1000 * repeated[1]:.1f} ms for 1 row"]
    if 8 in repeated:
        figures.append(f"{1000 * repeated[8]:.1f} for 8")
    return f"{', '.join(figures)}; prefill {prefill:.0f} tokens/s."


def _row(title: str, times: Sequence[float]) -> str:
    return f"| {title} | " + " | ".join(f"{1000 * time:.1f}" for time in times) + " |"
