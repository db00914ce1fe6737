"""`localspec pull` and `localspec import`: the two ways into the library."""

from pathlib import Path
from typing import Annotated

import typer

import localspec
from localspec_registry.library import projectors
from localspec_registry.metadata import modelfile
from localspec_registry.progress import size_text
from localspec_tui.cli.output import say


def pull(
    model: Annotated[str, typer.Argument(help="A catalog name, OWNER/REPO[:TAG] or a link.")],
    draft: Annotated[bool, typer.Option(help="Fetch a head or a draft model too.")] = True,
    convert: Annotated[bool, typer.Option("--convert", help="Build from safetensors.")] = False,
    projector: Annotated[bool, typer.Option(help="Fetch the file that reads images too.")] = True,
) -> None:
    """Fetch a model and its draft."""
    from localspec_tui.cli.progress import pull_progress

    with pull_progress() as report:
        pair = localspec.pull(model, report, draft=draft, convert=convert, projector=projector)
    name, unfit = pair.target.name, pair.target.info.unfit
    for role, installed in (
        ("Installed" if unfit else "Target", pair.target),
        ("Draft", pair.draft),
    ):
        if installed:
            say(f"{role}: {installed.name} ({size_text(installed.info.size)})")
    if file := projectors.find(pair.target):
        say(f"Projector: {file.name} ({size_text(file.stat().st_size)})")
    if not unfit:
        say(f"Try it: localspec chat {name}")
    elif unfit == modelfile.HEAD:
        say("It is a draft head. `localspec list` shows the models that it fits.")
    else:
        say(f"It is {unfit}, in {pair.target.path}")


def import_models(
    path: Annotated[Path, typer.Argument(help="A GGUF file, or a folder of GGUF or safetensors.")],
    quant: Annotated[str, typer.Option(help="What to build from safetensors.")] = "q8_0",
    target: Annotated[
        str | None, typer.Option(help="The model that a head in safetensors is for.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What to call the model. [default: as its file or folder]")
    ] = None,
) -> None:
    """Register GGUF files where they lie, or convert safetensors."""
    from localspec.api.internal import quantise
    from localspec_registry.install.import_files import import_path
    from localspec_tui.cli.progress import pull_progress

    with pull_progress() as report:
        models = import_path(path, quant, report, quantise.quantise, target, name)
    for model in models:
        say(f"Imported {model.name} ({size_text(model.info.size)})")
