"""`localspec search`: finds models in the catalog and on the hub, and says how each would run."""

from collections.abc import Sequence
from typing import Annotated

import typer

from localspec.api import internal
from localspec_registry import library
from localspec_registry.errors import DownloadError
from localspec_registry.library import Library, catalog
from localspec_registry.search import summary
from localspec_registry.search.summary import ModelSummary
from localspec_tui.cli.output import print_json, say, say_wrapped, tell
from localspec_tui.cli.parameters import AsJson
from localspec_tui.estimates import RunEstimate, capabilities_text, drafts_text


def search(
    words: Annotated[
        list[str], typer.Argument(help="Parts of a name, a use, or tools, vision or thinking.")
    ],
    hub: Annotated[bool, typer.Option(help="Send the words to Hugging Face too.")] = True,
    limit: Annotated[int, typer.Option(min=1, max=30, help="The most repos of the hub.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Find a model in the catalog or on the hub."""
    if not (words := " ".join(words).split()):
        raise typer.BadParameter("Give a word to search for, such as qwen, code or vision.")
    installed, machine = library.scan(), internal.capacity.Capacity.here()
    listed = [
        _best([RunEstimate.of(each, machine) for each in formats])
        for formats in summary.in_catalog(words, installed)
    ]
    listed.sort(key=lambda each: not each.fits)
    if not as_json:
        _print_section("In the catalog", listed)
    shown = {entry.model for each in listed for entry in catalog.find(each.model.name)}
    found = [
        RunEstimate.of(model, machine)
        for model in (_on_hub(words, limit, installed) if hub else [])
        if not any(entry.model in shown for entry in catalog.find(model.name))
    ]
    if as_json:
        sources = ("catalog", listed), ("hub", found)
        print_json([each.row | {"source": name} for name, section in sources for each in section])
    elif listed or found:
        _print_section("On the hub", found)
        say("Speeds are estimated from sizes, and leave out what a draft gains.")
        say("`localspec show NAME` says more, and `localspec pull NAME` downloads a model.")
    else:
        hint = catalog.suggest(" ".join(words))
        tell(f"No model was found.{hint} Try fewer words, or see `localspec catalog`.")


def _best(formats: Sequence[RunEstimate]) -> RunEstimate:
    """The format that is installed, or else the first that fits."""
    return min(formats, key=lambda each: (not each.model.installed, not each.fits))


def _on_hub(words: Sequence[str], limit: int, installed: Library) -> list[ModelSummary]:
    # The hub's client is slow to import, so the catalog's models are printed first.
    from localspec_registry.search import on_hub

    try:
        return on_hub.search(words, limit, installed, lambda progress: tell(progress.message))
    except DownloadError as error:
        tell(f"Only the catalog was searched. {error}")
        return []


def _print_section(title: str, estimates: Sequence[RunEstimate]) -> None:
    if estimates:
        say(f"{title}:\n")
    for estimate in estimates:
        model = estimate.model
        print_heading(model)
        # `pull` looks further for the draft of a model from outside the catalog.
        known = model.kind == "text" and (model.drafts or catalog.find(model.name))
        say_wrapped(estimate.text + (f" · draft: {drafts_text(model)}" if known else ""), "  ")
        say()


def print_heading(model: ModelSummary) -> None:
    marks = ", ".join(filter(None, [capabilities_text(model), "installed" * model.installed]))
    say_wrapped(f"{model.name}  ({marks})" if marks else model.name)
    if model.description:
        say_wrapped(model.description, "  ")
