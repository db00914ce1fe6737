"""`localspec chat`: starts the chat, and ends it cleanly."""

import gc
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

import localspec
from localspec.settings.reader import read_defaults
from localspec_tui.cli.output import tell
from localspec_tui.cli.parameters import LoadKeywords, OptionalModel, loads_a_model

if TYPE_CHECKING:
    from localspec_tui.chat.app import ChatApp


@loads_a_model
def chat(
    loading: LoadKeywords,
    model: OptionalModel = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Reopen the last chat.")] = False,
    preset: Annotated[str | None, typer.Option(help="A preset of settings.toml.")] = None,
) -> None:
    """Open the chat."""
    open_chat(model, resume, loading, preset)


def open_chat(
    model: str | None, resume: bool, loading: LoadKeywords, preset: str | None = None
) -> None:
    notices: list[str] = []
    defaults = read_defaults(notify=notices.append)
    chosen = None if preset is None else defaults.preset(preset)
    if not chosen and (chosen := defaults.preset_meant_by(model)):
        model = None
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise localspec.LocalspecError(
            "The chat needs a terminal. In a script, use `localspec run`."
        )

    # Importing makes no garbage, and looking for some would hold up the first screen.
    gc.disable()
    from localspec_tui.chat.app import ChatApp

    app = ChatApp(defaults, model, resume, loading, chosen, notices)
    gc.freeze()
    gc.enable()
    try:
        _run(app)
    finally:
        app.history.close()
        stopped = app.model_host.stop(seconds=2)
    if app.history.unsaved:
        tell(f"localspec: the end of the last reply is not saved. {app.history.unsaved}")
    if not stopped:
        # A load is still under way, and an orderly exit would free llama.cpp beneath it.
        os._exit(app.return_code or 0)
    sys.exit(app.return_code or 0)


def _run(app: "ChatApp") -> None:
    """Runs the app. SIGINT and SIGTERM end it as Ctrl+Q does."""
    import asyncio

    loop = asyncio.new_event_loop()

    def leave(number: int, frame: object) -> None:
        loop.call_soon_threadsafe(app.exit, None, 128 + number)

    earlier = {number: signal.signal(number, leave) for number in (signal.SIGINT, signal.SIGTERM)}
    if sys.platform != "win32":
        # Textual blocks once its terminal is gone, so this ends at once. Python runs a handler
        # only between calls into SQLite, and so never in the middle of a commit.
        signal.signal(signal.SIGHUP, lambda number, frame: os._exit(128 + number))
    try:
        app.run(loop=loop)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
