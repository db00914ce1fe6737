"""The parser of the command line."""

import importlib
from collections.abc import Iterable
from typing import Annotated

import typer

import localspec
from localspec_tui.cli.opening import open_chat
from localspec_tui.cli.output import say
from localspec_tui.cli.table import COMMANDS


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(root)
    for name in names:
        module, function, summary = COMMANDS[name]
        command = getattr(importlib.import_module(f"localspec_tui.cli.{module}"), function)
        app.command(name, short_help=summary)(command)
    return app


def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    resume: Annotated[bool, typer.Option("--continue", help="Reopen the last chat.")] = False,
) -> None:
    """Run a language model on this machine, faster. With no command, opens the chat."""
    if version:
        say(f"localspec {localspec.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        open_chat(None, resume, {})
