"""Opens the chat. It starts without the command-line parser."""

import gc
import os
import sys
from typing import Any

import localspec
from localspec_tui.cli.output import tell


def open_chat(
    model: str | None, resume: bool, loading: dict[str, Any], preset: str | None = None
) -> None:
    from localspec_tui.settings.reading import read_defaults

    defaults = read_defaults(notify=tell)
    chosen = None if preset is None else defaults.preset(preset)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise localspec.LocalspecError(
            "The chat needs a terminal. In a script, use `localspec run`."
        )

    # Importing makes no garbage, and looking for some would hold up the first screen.
    gc.disable()
    from localspec_tui.chat.app import ChatApp

    app = ChatApp(defaults, model, resume, loading, chosen)
    gc.freeze()
    gc.enable()
    app.run()
    if app.history.unsaved:
        tell(f"localspec: the end of the last reply is not saved. {app.history.unsaved}")
    if not app.runner.stop(seconds=2):
        # A load is still under way, and an orderly exit would free llama.cpp beneath it.
        os._exit(app.return_code or 0)
    sys.exit(app.return_code or 0)
