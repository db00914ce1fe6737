"""`localspec stop`: unloads a model, or ends the servers."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import typer

import localspec
from localspec.api.internal import instances
from localspec.server import control
from localspec.server.background import login
from localspec.settings.reader import read_defaults
from localspec_tui.cli.output import tell


def stop(
    model: Annotated[
        str | None, typer.Argument(help="A model or a preset. [default: end the server]")
    ] = None,
) -> None:
    """Unload a model from the running servers, or end them."""
    servers = instances.running()
    if model is None:
        login.pause_if_idle()
        end(servers)
    elif servers:
        names = _names(model)
        pinned = [server for server in servers if server.only in names]
        end(pinned)
        if not (unload(servers, names) or pinned):
            raise localspec.LocalspecError(f"{model} is not loaded. `localspec ps` shows what is.")
    if not servers:
        tell("No server is running.")


def end(servers: Sequence[instances.Instance]) -> None:
    with login.pausing(servers):
        control.end(servers)
    for server in servers:
        if not instances.is_alive(server.process):
            tell(f"Stopped the server at {server.url}.")
    for server in servers:
        if instances.is_alive(server.process):
            raise localspec.LocalspecError(
                f"The server at {server.url} has not ended. If it stays, end process "
                f"{server.process.pid} yourself."
            )


def unload(
    servers: Sequence[instances.Instance], names: Sequence[str], as_drafts: bool = False
) -> bool:
    """Whether any was loaded. `serve MODEL` never unloads its model, so it is not asked."""
    unloaded = False
    for server in servers:
        if server.ready and not server.only:
            for name in control.unload(server, names, as_drafts):
                tell(f"Unloaded {name} from the server at {server.url}.")
                unloaded = True
    return unloaded


def _names(text: str) -> list[str]:
    """The text itself counts too, as a loaded model may no longer be installed."""
    from localspec_registry import library

    settings, names = read_defaults(notify=tell), [text]
    if preset := settings.presets.get(text):
        text = preset.model or settings.model or text
    with contextlib.suppress(localspec.LocalspecError):
        names.append(library.resolve(text).name)
    return names
