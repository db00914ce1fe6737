"""`localspec bench`: measures what speculation gains."""

import contextlib
import dataclasses
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import localspec
from localspec.api import internal
from localspec.options import RequestOptions, request_options
from localspec_registry.progress import size_text
from localspec_tui import figures
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, print_table, say
from localspec_tui.cli.parameters import (
    AsJson,
    LoadKeywords,
    OptionalModel,
    loads_a_model,
    usage_errors,
)

if TYPE_CHECKING:
    from localspec.bench.summary import SummaryRow


@loads_a_model
def bench(
    loading: LoadKeywords,
    model: OptionalModel = None,
    prompts: Annotated[Path | None, typer.Option(help="A file in Spec-Bench's format.")] = None,
    max_tokens: Annotated[
        int, typer.Option(min=2, max=1_000_000, help="Tokens for each prompt.")
    ] = 96,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Times to run each prompt.")] = 1,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    llama_server: Annotated[Path | None, typer.Option(help="Race this program too.")] = None,
    llama_server_flags: Annotated[
        list[str] | None, typer.Option(help="Race one more llama-server, with these flags.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure what speculation gains on this machine."""
    from localspec.bench import race, servers, summary
    from localspec.bench.prompts import BUILT_IN, read_prompts
    from localspec_tui.cli.progress import bars

    sampling = RequestOptions(temperature=temperature, seed=1)
    with usage_errors():
        request_options(sampling)
    if llama_server_flags and not llama_server:
        raise typer.BadParameter("--llama-server-flags needs --llama-server PATH.")
    try:
        flag_sets = [[], list(servers.NO_DRAFT), *map(_words, llama_server_flags or [])]
    except ValueError as error:
        raise typer.BadParameter(f"--llama-server-flags: {error}.") from error
    to_time = read_prompts(prompts or BUILT_IN) * rounds
    model, loading = with_settings(model, loading)
    loading["disk_cache"] = 0  # A prompt from the disk would flatter whoever comes first.
    with contextlib.ExitStack() as stack:
        loaded = stack.enter_context(localspec.load(required(model), **loading))
        plain = sampling | RequestOptions(speculation="off")
        contenders: list[race.Contender] = [
            race.InProcess(summary.CONTROL, loaded, plain),
            race.InProcess(summary.PLAIN, loaded, plain),
            race.InProcess(summary.OURS, loaded, sampling),
        ]
        if llama_server:
            options = request_options(internal.model_details.details_of(loaded).sampling | sampling)
            for flags in flag_sets:
                server = servers.llama_server(llama_server.expanduser(), loaded, options, flags)
                contenders.append(stack.enter_context(server))
        # A bar that redrew itself would take time from the runs.
        with bars(refresh=False) as display:
            task = display.add_task("Timing", total=len(to_time) * len(contenders))
            display.refresh()
            trials = race.run_race(
                contenders,
                to_time,
                max_tokens,
                lambda: display.update(task, advance=1, refresh=True),
            )
        curve, details = loaded.cost_curve(), internal.model_details.details_of(loaded)
    kernels, share = details.kernels, details.kernel_share
    rows = summary.summarise(trials)
    if as_json:
        print_json(
            {
                "model": loaded.name,
                "drafts": loaded.drafts,
                "device": loaded.device,
                "processor": internal.hardware.processor(),
                "kernels": kernels and {"instruction_set": kernels.name, "served": share},
                "cost_curve": curve,
                "summary": [dataclasses.asdict(row) for row in rows],
                "trials": [
                    {"id": t.prompt.id, "timings": dataclasses.asdict(t)["timings"]} for t in trials
                ],
            }
        )
        return
    drafts = " and ".join(loaded.drafts) or "lookup alone"
    say(f"{loaded.name} with {drafts}, on {loaded.device} ({internal.hardware.processor()})")
    say(f"CPU kernels: {internal.plan_report.kernels_text(kernels, share)}\n")
    say(f"What a pass costs by its rows; one row takes {curve[0] * 1000:.1f} ms:")
    say("\n".join(figures.curve_plot(curve, width=40, rows=12)))
    say("\nSpeculation against plain decoding, with 95% intervals:")
    ours = [row for row in rows if row.contender == summary.OURS]
    _print_rows("KIND", [(row.kind, row) for row in ours])
    if sources := ours[-1].sources:
        say("\nThe share of the tokens that each drafter guessed:")
        print_table(
            ("KIND", *map(str.upper, sources)),
            ((row.kind, *(f"{row.sources.get(s, 0):.0%}" for s in sources)) for row in ours),
        )
    say(f"\nOver all prompts. `{summary.CONTROL}` shows this machine's noise:")
    _print_rows("CONTENDER", [(row.contender, row) for row in rows if row.kind == summary.ALL])


def _print_rows(head: str, rows: "list[tuple[str, SummaryRow]]") -> None:
    print_table(
        (head, "TOK/S", "SPEED-UP", "WITH PROMPT", "TOK/STEP", "ACCEPTED", "FIRST", "MEMORY"),
        (
            (
                label,
                f"{row.tokens_per_second:.1f}",
                row.speedup or "-",
                row.request_speedup or "-",
                f"{row.tokens_per_step:.2f}",
                f"{row.acceptance_rate:.0%}",
                f"{row.first_token_seconds:.2f} s",
                size_text(row.peak_memory),
            )
            for label, row in rows
        ),
    )


def _words(flags: str) -> list[str]:
    """On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(flags, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = "" if os.name == "nt" else "\\"
    return list(words)
