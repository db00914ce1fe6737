"""Chooses the number of threads by timing forward passes, once for each model and machine."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.load_plan import ModelPlan
from localspec.loading.profile import CURVES, key_of, make_timer

# The tokens of a typical verification pass, in which both bandwidth and arithmetic count.
_TOKENS = 4
# Another number must take less than this share of the default's time, in all rounds but one.
_CLEAR_WIN, _ROUNDS = 0.9, 5
# A pass of fewer seconds is run twice, as starting threads would be much of its time.
_QUICK_PASS = 0.05
_MOST_SECONDS = 6.0


def threads_for(model_plan: ModelPlan, weights: LlamaModel, interrupt: Interrupt) -> int:
    """The best number of threads. Only our kernels suit unequal cores, so only they are timed."""
    choices = model_plan.thread_choices
    if len(choices) < 2 or not (weights.kernels and weights.kernel_share > 0.5):
        return model_plan.settings.threads
    model = model_plan.model.path.name, model_plan.model.info.size, weights.offloaded
    key = key_of("threads", hardware.processor(), choices, weights.kernels.build, model)
    if type(stored := CURVES.read().get(key)) is int and stored in choices:
        return stored
    # What is best beside another program's work is not worth keeping.
    if hardware.is_busy():
        return choices[0]
    settings = dataclasses.replace(model_plan.settings, size=64, threads=max(choices), parallel=1)
    with contextlib.closing(LlamaContext(weights, settings)) as context:
        context.watch(interrupt)
        timer = make_timer(context.sequences[0], weights, time.perf_counter)

        def seconds_on(threads: int) -> float:
            context.use_threads(threads)
            return timer(min(_TOKENS, context.max_tree_size))

        chosen = fastest(choices, seconds_on)
    CURVES.update({key: chosen})
    return chosen


def fastest(choices: Sequence[int], seconds_on: Callable[[int], float]) -> int:
    """The first of `choices`, unless another clearly wins within the time allowed.

    They are timed in rotation, so that a change in the machine's speed affects them alike.
    """
    default, *others = choices
    # The first pass also pages in the buffers.
    spent = usual = seconds_on(default)

    def timed(threads: int) -> float:
        nonlocal spent
        spent += (seconds := seconds_on(threads))
        if seconds < _QUICK_PASS:
            spent += (seconds := seconds_on(threads))
        return seconds

    shares: dict[int, list[float]] = {threads: [] for threads in others}
    for _ in range(_ROUNDS):
        if not shares or spent + (1 + len(shares)) * usual > _MOST_SECONDS:
            return default
        usual = timed(default)
        for threads in list(shares):
            shares[threads].append(timed(threads) / usual)
            if sum(share >= _CLEAR_WIN for share in shares[threads]) > 1:
                del shares[threads]
    return min(shares, key=lambda threads: sorted(shares[threads])[_ROUNDS // 2], default=default)
