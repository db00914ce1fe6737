"""The parser of the command line."""

import importlib
from collections.abc import Container
from typing import Annotated, Any

import typer
import typer.core

import localspec
from localspec_tui.cli.output import say

# Each command's module in this folder, its function, and its line in the help.
COMMANDS = {
    "chat": ("chat", "chat", "Open the chat."),
    "run": ("run", "run", "Print one reply, or answer a file of prompts."),
    "chats": ("chats", "chats", "List, search, print or export the saved chats."),
    "search": ("search", "search", "Find a model in the catalog or on the hub."),
    "pull": ("pull", "pull", "Fetch a model and its draft."),
    "list": ("listing", "list_models", "Show the models and draft heads on this machine."),
    "show": ("show", "show", "Show where a model would go and why, even before a download."),
    "catalog": ("library", "show_catalog", "Show the models that can be pulled by name."),
    "import": ("pull", "import_models", "Register GGUF files, or convert safetensors."),
    "rm": ("library", "remove", "Delete a pulled model, or forget an imported one."),
    "pair": ("pair", "pair", "Rank the drafts for a target, or judge one."),
    "distill": ("distill", "distill", "Train a draft head for a model, on this machine."),
    "bench": ("bench", "bench", "Measure what speculation gains on this machine."),
    "serve": ("serve", "serve", "Serve OpenAI, Anthropic, Ollama and llama.cpp clients."),
    "ps": ("ps", "ps", "Show the models that a server has loaded."),
    "stop": ("stop", "stop", "Unload a model from the server, or end the server."),
    "worker": ("worker", "worker", "Lend this machine's devices to another's --rpc."),
    "cache": ("cache", "cache", "Show or delete the long prompts that are kept on disk."),
    "doctor": ("doctor", "doctor", "Check the build and the machine."),
}


class _SectionedCommand(typer.core.TyperCommand):
    """A command that lists its options in sections, as Typer does only in its boxed help."""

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


def make_app(needed: Container[str] = COMMANDS) -> typer.Typer:
    """The parser. A command that is not `needed` is only listed, and its module is not imported."""
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(root)
    for name, (module, function, summary) in COMMANDS.items():
        command = _only_listed
        if name in needed:
            command = getattr(importlib.import_module(f"localspec_tui.cli.{module}"), function)
        app.command(name, short_help=summary, cls=_SectionedCommand)(command)
    return app


def _only_listed() -> None:
    raise AssertionError("The command line did not name this command.")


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
        from localspec_tui.cli.chat import open_chat

        open_chat(None, resume, {})
