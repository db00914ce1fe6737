"""The stage that runs the real loop with real passes, on replayed guesses and verdicts."""

import localspec
from benchmarks.gpu import internals, pairs, replaying
from benchmarks.gpu.replaying import Player
from benchmarks.gpu.workplace import Workplace, open_bundle

_GREEDY, _SAMPLED = {"temperature": 0}, {"temperature": 0.8, "seed": 1}
USELESS = "auto, with a useless draft"
MODES = {
    "plain": _GREEDY | {"speculation": "off"},
    "plain, sampled": _SAMPLED | {"speculation": "off"},
    "lookup": _GREEDY | {"speculation": "lookup"},
    "a chain of 3": _GREEDY | {"speculation": 3},
    "a chain of 7, sampled": _SAMPLED | {"speculation": 7},
    "auto": _GREEDY,
    USELESS: _GREEDY,
}
_COLUMNS = (
    "Tokens a second",
    "Speed-up",
    "Tokens a step",
    "Rows a step",
    "Our ms a step",
    "Target's graphs reused",
    "Draft's",
)


def run(place: Workplace, pair: str) -> None:
    (target, draft), takes = pairs.paths(place, pair), replaying.takes(place.small)
    print(f"## The loop: {target.stem} with {draft.stem}\n")
    print(f"**Passes are real; guesses and verdicts are replayed** from {open_bundle()}.\n")
    print("| Speculation |", *(f"{column} |" for column in _COLUMNS))
    print("|---|" + "--:|" * len(_COLUMNS))
    plain = {}
    for mode, options in MODES.items():
        player = Player(drafts=mode != USELESS)
        with (
            pairs.new_home(),
            player.installed(),
            localspec.load(target, draft, context=4096) as model,
        ):
            internals.warm_up(model)
            player.play(model, takes[-1], **options)  # Not counted: the planner has just begun.
            tally = replaying.total([player.play(model, take, **options) for take in takes])
        speed, steps = tally.tokens / tally.seconds, tally.passes[0]
        shares = (
            f"{reused / passes:.0%} of {passes:.0f}" if passes else ""
            for passes, reused in zip(tally.passes, tally.reused, strict=True)
        )
        figures = (
            speed / plain.setdefault(options["temperature"], speed),
            tally.tokens / steps,
            tally.rows / steps,
            tally.outside / steps * 1e3,
        )
        cells = mode, f"{speed:.1f}", *(f"{figure:.2f}" for figure in figures), *shares
        print("|", *(f"{cell} |" for cell in cells))
