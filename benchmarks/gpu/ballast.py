"""The stage that lets localspec place a pair by itself on a card with 6 GB free."""

import contextlib
import sys
from collections.abc import Iterator

import localspec
from benchmarks.gpu import internals, pairs, replaying
from benchmarks.gpu.workplace import Workplace
from localspec.api.model import engine_of

FREE = 6 * 10**9
# Vulkan refuses a much larger buffer.
_PIECE = 1 << 30
_COLUMNS = ("Context", "Draft asked for", "Target", "Draft", "MiB left", "Plain", "Auto")


def free() -> int:
    return sum(gpu.free for gpu in internals.gpus())


@contextlib.contextmanager
def ballast(small: bool) -> Iterator[int]:
    """Leaves `FREE` on the first GPU and nothing on others. A rehearsal holds only a little."""
    sizes = []
    with contextlib.ExitStack() as stack:
        for number, gpu in enumerate(internals.gpus()):
            spare = _PIECE // 4 if small else gpu.free - (_PIECE // 4 if number else FREE)
            for start in range(0, spare, _PIECE):
                sizes.append(min(_PIECE, spare - start))
                stack.enter_context(internals.allocated(gpu, sizes[-1]))
        yield sum(sizes)


def try_out(target, draft: str | None, takes, **options: int) -> tuple[int, list[str]]:
    """Prints a row, and gives the target's layers on the GPU and what the user is told."""
    player = replaying.Player(drafts=True)
    with player.installed(), localspec.load(target, draft, **options) as model:
        internals.warm_up(model)
        speeds = []
        for mode in ("off", "auto"):
            tallies = [player.play(model, t, temperature=0, speculation=mode) for t in takes]
            tally = replaying.total(tallies[1:])
            speeds.append(f"{tally.tokens / tally.seconds:.1f}")
        context = f"{engine_of(model).target.size}{'' if options else ' (default)'}"
        cells = context, draft or "none", *[*internals.places(model), ""][:2], free() >> 20, *speeds
        print("|", *(f"{cell} |" for cell in cells))
        return internals.target_share(model), internals.notes(model)


def run(place: Workplace, pair: str) -> None:
    target, draft = pairs.paths(place, pair)
    print(f"## Placement under a ballast: {target.stem}\n")
    if not internals.gpus():
        print("There is no GPU to fill.")
        return
    takes, told, faults = replaying.takes(place.small)[:4], {}, []
    with pairs.new_home(), ballast(place.small) as held:
        internals.install(draft)
        print(f"The ballast holds {held >> 20} MiB, and {free() >> 20} MiB are free.", end=" ")
        print("Speeds are tokens a second, **on replayed guesses and verdicts**.\n")
        if not place.small and free() > 1.1 * FREE:
            sys.exit("The back end does not count the ballast, so placement cannot be tested.")
        print("|", *(f"{column} |" for column in _COLUMNS))
        print("|" + "---|" * len(_COLUMNS))
        for options in ({}, {"context": 16384}):
            alone, notes = try_out(target, None, takes, **options)
            beside, more = try_out(target, "auto", takes, **options)
            told |= dict.fromkeys(notes + more)
            faults += ["The automatic draft took layers from the target."] * (beside < alone)
    print("", *(f"- {note}" for note in told), sep="\n")
    faults += [note for note in told if "Allocation failed" in note]
    if faults:
        sys.exit("\n".join(faults))
