"""The `localspec` command: how it starts, and how it ends."""

import os
import sys

from localspec_registry.errors import LocalspecError
from localspec_tui.cli import streams
from localspec_tui.cli.table import COMMANDS, HELP


def main() -> None:
    # NumPy's idle BLAS threads would only compete with llama.cpp's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    streams.prepare()
    try:
        try:
            _start(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        from localspec_tui.cli.output import tell

        if os.environ.get("LOCALSPEC_TRACEBACK") and not isinstance(
            error, LocalspecError | OSError
        ):
            raise
        tell(f"localspec: {_message(error)}")
        sys.exit(1)


def _start(words: list[str]) -> None:
    """Importing the parser takes longer than the commonest commands do, so those go without it."""
    match None if "_LOCALSPEC_COMPLETE" in os.environ else words:
        case ["--help" | "-h"]:
            print(HELP)
        case ["list"] | ["list", "--json"]:
            from localspec_tui.cli.listing import print_models

            print_models(as_json="--json" in words)
        case [] | ["chat"] | ["--continue"] | ["chat", "--continue" | "-c"]:
            _chat(None, resume=words not in ([], ["chat"]))
        case ["chat", model] if not model.startswith("-"):
            _chat(model, resume=False)
        case _:
            from localspec_tui.cli.commands import make_app

            app = make_app([word for word in words[:1] if word in COMMANDS] or COMMANDS)
            # Left to find the arguments, Typer on Windows expands $NAME, %NAME% and * in them.
            app(words, prog_name="localspec")


def _chat(model: str | None, resume: bool) -> None:
    from localspec_tui.cli.opening import open_chat

    open_chat(model, resume, {})


def _message(error: Exception) -> str:
    if isinstance(error, LocalspecError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename!s:.300}: " if error.filename else ""
        return f"{place}{error.strerror}."
    return (
        f"{type(error).__name__}: {str(error).rstrip('.'):.300}. "
        "Check the arguments; LOCALSPEC_TRACEBACK=1 shows where it happened."
    )
