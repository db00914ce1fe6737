"""`localspec cache`: shows or deletes the prompt cache on disk."""

from typing import Annotated

import typer

from localspec.api import internal
from localspec.distillation import state
from localspec_registry.progress import size_text
from localspec_tui.cli.output import say
from localspec_tui.figures import count


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete them.")] = False,
    clear_distill: Annotated[
        bool, typer.Option("--clear-distill", help="Delete the unfinished runs of `distill`.")
    ] = False,
) -> None:
    """Show or delete the long prompts that are kept on disk."""
    if clear:
        internal.disk_cache.clear()
    if clear_distill:
        state.delete_unfinished()
    sizes = internal.disk_cache.sizes()
    say(f"{count(len(sizes), 'file')}, {size_text(sum(sizes))}, in {internal.disk_cache.folder()}")
    if size := state.unfinished_bytes():
        say(f"Unfinished runs of `distill` have {size_text(size)} in {state.runs_folder()}")
        say("--clear-distill deletes those that are not at work.")
