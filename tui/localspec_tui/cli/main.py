"""The `localspec` command, and how it ends."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import localspec
from localspec_tui.cli import bench, cache, chat, doctor, library, pair, pull, run, serve, show
from localspec_tui.cli.output import say, tell

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "chat": chat.chat,
    "run": run.run,
    "pull": pull.pull,
    "list": library.list_models,
    "show": show.show,
    "catalog": library.show_catalog,
    "import": pull.import_models,
    "rm": library.remove,
    "pair": pair.pair,
    "bench": bench.bench,
    "serve": serve.serve,
    "worker": serve.worker,
    "cache": cache.cache,
    "doctor": doctor.doctor,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


@app.callback(invoke_without_command=True)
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
        chat.open_chat(None, resume, {})


def main() -> None:
    # NumPy's idle BLAS threads would only compete with llama.cpp's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        app(prog_name="localspec")
    except localspec.LocalspecError as error:
        tell(f"localspec: {error}")
        sys.exit(1)
