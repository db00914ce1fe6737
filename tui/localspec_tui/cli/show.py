"""`localspec show`: prints a model's load plan, from its header if it is not downloaded yet."""

import dataclasses
from pathlib import Path
from typing import Any

import localspec
from localspec.api import internal
from localspec_registry import library
from localspec_registry.library import catalog, references
from localspec_registry.metadata.distilled import DistillRecord
from localspec_registry.pairing import distilled
from localspec_registry.progress import size_text
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, print_table, say, say_wrapped
from localspec_tui.cli.parameters import AsJson, LoadKeywords, OptionalModel, loads_a_model
from localspec_tui.cli.search import print_heading
from localspec_tui.estimates import RunEstimate, drafts_text, speed_text


@loads_a_model
def show(loading: LoadKeywords, model: OptionalModel = None, as_json: AsJson = False) -> None:
    """Show where a model would go and why, even before a download."""
    model, loading = with_settings(model, loading)
    if not (installed := _installed(model := required(model))):
        _show_before_download(model.strip(), loading, as_json)
    elif record := distilled.record_of(installed):
        _show_head(record, as_json)
    elif as_json:
        print_json(internal.plan_report.report(model, loading))
    else:
        print_plan(model, loading)


def _installed(model: str) -> library.LocalModel | None:
    """None is for a model that could be downloaded."""
    try:
        return library.resolve(model)
    except localspec.ModelNotFoundError:
        name = model.strip()
        if name.lower().startswith("ollama/") or not (catalog.find(name) or references.parse(name)):
            raise
        return None


def _show_before_download(name: str, loading: LoadKeywords, as_json: bool) -> None:
    from localspec_registry.search.preview import preview

    with preview(name) as found:
        model, report, problem = found.summary, None, found.problem
        if found.library:
            try:
                report = internal.plan_report.report(model.name, loading, found.library)
                report["projector"] = report["projector"] and Path(report["projector"]).name
            except localspec.LoadError as error:
                problem = str(error)
    machine = internal.capacity.Capacity.here()
    own, *formats = (RunEstimate.of(each, machine) for each in (model, *found.formats))
    if as_json:
        download = own.row | {"formats": [each.row for each in formats], "problem": problem or None}
        print_json((report or {"version": 1}) | {"download": download})
        return
    print_heading(model)
    # What the plan finds, or fails on, is surer than an estimate from the size.
    say_wrapped(size_text(model.size) if found.library else own.text, "  ")
    if model.kind == "text":
        say_wrapped(f"Draft: {drafts_text(model)}", "  ")
    if model.licence:
        say_wrapped(f"Licence: {model.licence}", "  ")
    say()
    if report:
        _print_report(report)
        say()
    elif problem:
        why = "It would not load." if found.library else "There is no plan, so no option is used."
        say_wrapped(f"{why} {problem}")
        say()
    if formats:
        rows = (
            (e.model.name, size_text(e.model.size), e.fit, speed_text(e.speed) if e.speed else "-")
            for e in formats
        )
        print_table(("OTHER FORMATS", "SIZE", "FITS", "TOK/S"), rows)
        say()
    say(f"It is not installed. Get it with: localspec pull {name}")


def _show_head(record: DistillRecord, as_json: bool) -> None:
    if as_json:
        print_json({"version": 1, "distilled": dataclasses.asdict(record)})
    else:
        say(f"The head was distilled from {record.target}.")
        _print_record(record)


def _print_record(record: DistillRecord) -> None:
    say(f"In {record.minutes:.0f} minutes it learned from {record.sources}.")
    say(f"Its first guess was right {record.acceptance:.0%} of the time, and {record.verdict}.")


def print_plan(model: str, loading: LoadKeywords) -> None:
    _print_report(internal.plan_report.report(model, loading))


def _print_report(report: dict[str, Any]) -> None:
    print_table(
        ("ROLE", "MODEL", "CONTEXT", "CACHE", "MEMORY", "PLACE", "CPU KERNELS"),
        (
            (
                *(each["role"], each["name"], f"{each['context']:,}"),
                f"{size_text(each['cache_bytes'])}, {each['kv_type']}"
                + (", window-sized" if each["window_sized"] else ""),
                *(size_text(each["bytes"]), each["place"], each["kernels"] or "-"),
            )
            for each in report["models"]
        ),
    )
    speed = speed_text(report["tokens_per_second"])
    say(f"\nIt should decode about {speed} tokens a second before speculation.")
    if report["context_limit"] > report["models"][0]["context"]:
        say(f"The context grows as needed, up to {report['context_limit']:,} tokens.")
    if states := report["states"]:
        chains = f", with chains of {n} draft tokens" if (n := states["rollback_tokens"]) else ""
        more = f" More are added when replies overlap, for up to {states['most_replies']} at once."
        say(
            f"\nOf the cache, {size_text(states['bytes'])} are the recurrent states of one reply"
            f"{chains}.{more if states['most_replies'] > 1 else ''}"
        )
    if report["head"]:
        say(f"\nThe head is {report['head']}.")
    if report["distilled"]:
        _print_record(DistillRecord(**report["distilled"]))
    if report["projector"]:
        say(
            f"\nIt reads images with {report['projector']}, which is loaded for the first one. "
            f"It takes about {size_text(report['projector_bytes'])} on {report['projector_place']}."
        )
    say()
    print_table(
        ("MEMORY", "PLANNED", "FREE", "RESERVE"),
        (
            (each["name"], *(size_text(each[key]) for key in ("bytes", "free", "reserve")))
            for each in report["memory"]
        ),
    )
    if alternatives := report["rivals"]:
        say("\nThe best plan with each other choice. Times are estimated from sizes, not measured.")
        print_table(
            ("WITH", "TIME A TOKEN", "TARGET ON", "WHY NOT"),
            ((r["choice"], f"{r['time']:.2f}×", r["place"], r["why_not"]) for r in alternatives),
        )
    if report["notices"]:
        say("\n" + "\n".join(report["notices"]))
