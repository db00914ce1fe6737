"""This module prints a race's results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.common.servers import LLAMA_SERVER
from localspec.bench import summary
from localspec.bench.race import Trial
from localspec.bench.summary import OURS, PLAIN

BASELINE = "baseline"
Replies = dict[str, list[str]]
"""Each contender's reply to each prompt."""


def fastest_llama_servers(trials: Sequence[Trial]) -> list[str]:
    names = [name for name in trials[0].timings if name.startswith(LLAMA_SERVER)]
    return sorted(names, key=lambda name: summary.mean_speed(trials, name), reverse=True)


def print_report(trials: Sequence[Trial], replies: Replies) -> None:
    """Prints the speeds, and ratios over the fastest llama-server, the baseline and plain."""
    names = list(replies)
    rows = []
    for row in summary.summarise(trials)[-len(names) :]:
        same = sum(a == b for a, b in zip(replies[row.contender], replies[OURS], strict=True))
        speed, per_step = f"{row.tokens_per_second:.1f}", f"{row.tokens_per_step:.2f}"
        share = f"{same} of {len(replies[OURS])}"
        rows.append([row.contender, speed, per_step, f"{row.acceptance_rate:.0%}", share])
    _print_table(["Contender", "Tokens/s", "Tokens a step", "Accepted", f"Same as {OURS}"], rows)
    for reference in (*fastest_llama_servers(trials)[:1], BASELINE, PLAIN):
        if reference in names:
            _print_table(
                [f"Over {reference}", "Decoding", "First token", "Whole request", "Worst prompt"],
                (_ratios(trials, name, reference) for name in names if name != reference),
            )
    rows = []
    for trial in trials:
        speeds = [f"{timing.tokens_per_second:.1f}" for timing in trial.timings.values()]
        rows.append([f"{trial.prompt.id} {trial.prompt.kind}", *speeds])
    _print_table(["Tokens/s by prompt", *names], rows)


def _ratios(trials: Sequence[Trial], name: str, reference: str) -> list[str]:
    measures = summary.decoding, summary.first_token, summary.whole_request
    means = [str(summary.ratio(trials, name, reference, measure) or "-") for measure in measures]
    speeds = [[summary.decoding(trial.timings[n]) for n in (name, reference)] for trial in trials]
    ratios = [ours / theirs for ours, theirs in speeds if ours and theirs]
    return [name, *means, f"{min(ratios):.2f}×" if ratios else "-"]


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print("|", " | ".join(cells), "|")
