"""Times a new head against the draft that the model used before."""

from collections.abc import Callable
from pathlib import Path

from localspec.api.entry import load
from localspec.bench import summary
from localspec.bench.prompts import read_prompts
from localspec.bench.race import InProcess, Timing, Trial, run_race
from localspec.errors import DistillError
from localspec.options import LoadOptions, RequestOptions

_MAX_TOKENS = 96
_HEAD, _RIVAL = "head", "rival"


def speedup(
    model: str, head: Path, rival: str, options: LoadOptions, done: Callable[[int, int], object]
) -> float:
    """The head's speed over the rival's, or over lookup's if `rival` is empty.

    Two loads may not fit together. So the rival has half of the prompts before the head and half
    after it, which cancels a steady drift. A seed gives both the same text at the usual sampling.
    """
    prompts = read_prompts()
    timings: dict[str, dict[str, Timing]] = {prompt.id: {} for prompt in prompts}
    steps = iter(range(1, 2 * len(prompts) + 1))
    for name, draft, share in (
        (_RIVAL, rival or None, prompts[::2]),
        (_HEAD, head, prompts),
        (_RIVAL, rival or None, prompts[1::2]),
    ):
        with load(model, draft, **options) as loaded:
            contender = InProcess(name, loaded, RequestOptions(seed=1))
            room = loaded.context - 2 * _MAX_TOKENS
            fitting = [prompt for prompt in share if len(loaded.tokenize(prompt.text)) <= room]
            for trial in run_race(
                [contender], fitting, _MAX_TOKENS, lambda: done(next(steps), 2 * len(prompts))
            ):
                timings[trial.prompt.id] |= trial.timings
    trials = [Trial(prompt, timings[prompt.id]) for prompt in prompts]
    if not (ratio := summary.ratio(trials, _HEAD, _RIVAL, summary.decoding)):
        raise DistillError(
            "The head cannot be timed, as no prompt fits the context or gets a reply. "
            "Give a larger context, and the work goes on from there."
        )
    return ratio.value
