"""`localspec chat`."""

import os
import sys
from typing import Annotated

import typer

import localspec
from localspec_tui.cli.parameters import Loading, OptionalModel, loads_a_model


@loads_a_model
def chat(
    loading: Loading,
    model: OptionalModel = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Reopen the last chat.")] = False,
) -> None:
    """Open the chat."""
    open_chat(model, resume, loading)


def open_chat(model: str | None, resume: bool, loading: Loading) -> None:
    from localspec_tui.chat.settings import read_defaults

    defaults = read_defaults()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise localspec.LocalspecError(
            "The chat needs a terminal. In a script, use `localspec run`."
        )

    from localspec_tui.chat.app import ChatApp

    app = ChatApp(defaults, model, resume, loading)
    app.run()
    if not app.runner.stop(seconds=2):
        # A load is still under way, and an orderly exit would free llama.cpp beneath it.
        os._exit(app.return_code or 0)
    raise typer.Exit(app.return_code or 0)
