"""`localspec cache`."""

from typing import Annotated

import typer

from localspec_registry.progress import size_text
from localspec_tui.cli.output import say


def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete them.")] = False) -> None:
    """Show or delete the long prompts that are kept on disk."""
    from localspec.engine.cache import disk

    if clear:
        disk.clear()
    sizes = disk.sizes()
    files = "1 file" if len(sizes) == 1 else f"{len(sizes)} files"
    say(f"{files}, {size_text(sum(sizes))}, in {disk.folder()}")
