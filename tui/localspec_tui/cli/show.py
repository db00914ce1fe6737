"""`localspec show`: prints a model's load plan."""

from localspec.api import internal
from localspec_registry.progress import size_text
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, print_table, say
from localspec_tui.cli.parameters import AsJson, LoadKeywords, OptionalModel, loads_a_model


@loads_a_model
def show(loading: LoadKeywords, model: OptionalModel = None, as_json: AsJson = False) -> None:
    """Show where a model would go and why, without loading it."""
    model, loading = with_settings(model, loading)
    if as_json:
        print_json(internal.plan_report.report(required(model), loading))
    else:
        print_plan(required(model), loading)


def print_plan(model: str, loading: LoadKeywords) -> None:
    report = internal.plan_report.report(model, loading)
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
    if report["context_limit"] > report["models"][0]["context"]:
        say(f"\nThe context grows as needed, up to {report['context_limit']:,} tokens.")
    if states := report["states"]:
        chains = f", with chains of {n} draft tokens" if (n := states["rollback_tokens"]) else ""
        more = f" More are added when replies overlap, for up to {states['most_replies']} at once."
        say(
            f"\nOf the cache, {size_text(states['bytes'])} are the recurrent states of one reply"
            f"{chains}.{more if states['most_replies'] > 1 else ''}"
        )
    if report["head"]:
        say(f"\nThe head is {report['head']}.")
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
