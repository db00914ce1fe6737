"""`localspec chat`."""

from typing import Annotated

import typer

from localspec_tui.cli.opening import open_chat
from localspec_tui.cli.parameters import Loading, OptionalModel, loads_a_model


@loads_a_model
def chat(
    loading: Loading,
    model: OptionalModel = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Reopen the last chat.")] = False,
    preset: Annotated[str | None, typer.Option(help="A preset of settings.toml.")] = None,
) -> None:
    """Open the chat."""
    open_chat(model, resume, loading, preset)
