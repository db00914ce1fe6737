"""`localspec catalog` and `localspec rm`: show what can be pulled, and remove a model."""

import sys
from typing import Annotated

import typer

import localspec
from localspec.api import internal
from localspec_registry import library
from localspec_registry.install import removal
from localspec_registry.library import catalog
from localspec_registry.progress import size_text
from localspec_tui.cli.output import print_json, print_table, say, tell
from localspec_tui.cli.parameters import AsJson, ModelArgument


def show_catalog(as_json: AsJson = False) -> None:
    """Show the models that can be pulled by name, and which fit."""
    installed, capacity = library.scan(), internal.capacity.Capacity.here()
    rows = [
        {
            "name": entry.name,
            "kind": entry.kind,
            "size": entry.size,
            "draft": entry.draft,
            "head": entry.drafter if entry.drafter != entry.draft else None,
            "licence": entry.licence,
            "fit": capacity.fit(entry.pair_size),
            "checked": entry.checked,
            "installed": bool(installed.find(entry.name) or library.copies_of(entry, installed)),
        }
        for entry in catalog.entries()
    ]
    if as_json:
        print_json(rows)
        return
    print_table(
        ("NAME", "SIZE", "DRAFT", "LICENCE", "FITS", "CHECKED", ""),
        (
            (
                entry.name,
                size_text(entry.size),
                " + ".join(entry.drafters) or ("-" if entry.kind == "text" else f"({entry.kind})"),
                entry.licence,
                row["fit"],
                "yes" if entry.checked else "no",
                "installed" if row["installed"] else "",
            )
            for entry, row in zip(catalog.entries(), rows, strict=True)
        ),
    )
    best = capacity.recommend()
    say("\nA file that is not CHECKED has never been pulled from the hub, and may have moved.")
    say(f"Recommended for this machine ({size_text(best.pair_size)}): localspec pull {best.name}")


def remove(
    model: ModelArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a pulled model, or forget an imported one."""
    from localspec.api.internal import instances
    from localspec_tui.cli import stop

    plan, servers = removal.plan_removal(model), instances.running()
    names = plan.delete + plan.forget
    for note in plan.notes:
        tell(note)
    steps = [f"delete {name}" for name in plan.delete]
    steps += [f"forget {name} (its file stays)" for name in plan.forget]
    pinned = [server for server in servers if server.only in names]
    steps += [f"end the server at {server.url}, which serves only it" for server in pinned]
    for server in servers:
        for draft in set(server.drafts).intersection(names) if server not in pinned else ():
            tell(f"The server at {server.url} keeps {draft} as its draft until it ends.")
    if not yes:
        tell(f"This will {' and '.join(steps)}. Go on? [y/N]")
        if not sys.stdin or sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise localspec.LocalspecError("Nothing was removed. Answer y, or pass --yes.")
    stop.end(pinned)
    stop.unload(servers, names, as_drafts=True)
    removal.remove(plan)
    say(f"Removed {' and '.join(names)}.")
