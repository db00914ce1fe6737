"""The entry point of the `localspec` command, which turns any error into one message."""

import os
import sys

from localspec_registry.errors import LocalspecError
from localspec_tui.cli import streams
from localspec_tui.cli.output import tell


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
        if os.environ.get("LOCALSPEC_TRACEBACK") and not isinstance(
            error, LocalspecError | OSError
        ):
            raise
        tell(f"localspec: {_message(error)}")
        sys.exit(1)


def _start(words: list[str]) -> None:
    from localspec_tui.cli.commands import make_app

    # A shell that asks for completions passes its words in the environment.
    app = make_app() if "_LOCALSPEC_COMPLETE" in os.environ else make_app(words)
    # Left to find the arguments, Typer on Windows expands $NAME, %NAME% and * in them.
    app(words, prog_name="localspec")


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
