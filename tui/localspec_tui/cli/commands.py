"""The parser of the command line."""

import importlib
from collections.abc import Iterable
from typing import Annotated, Any

import typer
import typer.core

import localspec
from localspec_tui.cli.opening import open_chat
from localspec_tui.cli.output import say
from localspec_tui.cli.table import COMMANDS


class _Command(typer.core.TyperCommand):
    """Lists its options in sections, which Typer itself does only in its boxed help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or parameter.param_type_name + "s"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title.capitalize(), []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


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
        app.command(name, short_help=summary, cls=_Command)(command)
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
