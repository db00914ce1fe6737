"""The function `connect`."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from localspec.api.installed import explaining_a_preset
from localspec.api.model import Model, reference_of
from localspec.api.remote import instances, wire
from localspec.api.remote.connection import ServerConnection
from localspec.api.remote.instances import Instance
from localspec.api.remote.model import ConnectedModel
from localspec.engine.thread import POLL_SECONDS
from localspec.errors import OptionError, ServerError
from localspec.options import LoadOptions, declared, refuse_unknown
from localspec_registry import library
from localspec_registry.library import ModelName
from localspec_registry.progress import Progress, Report, ignore

# A server that is ending may write gigabytes of prompts to disk.
_ENDING_SECONDS = 60


class ConnectOptions(LoadOptions, total=False):
    """The keywords of `connect`."""

    draft: ModelName | Sequence[ModelName] | None


def connect(
    model: str | os.PathLike[str] | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    **options: Unpack[ConnectOptions],
) -> Model:
    """A model in your running server, which loads it if need be. Without a name, its default model.

    It takes `draft` and the options of `load`. Those that you leave out are the server's, except
    that a named model has no `lora`. Raises `ServerError` if no server can give this model.
    """
    refuse_unknown(options, ["draft", "progress", *declared(LoadOptions)])
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function or None, not {progress!r:.60}.")
    asked, report = wire.portable(options), progress or ignore
    reference = path = None
    if model is not None:
        with explaining_a_preset(model):
            file = library.resolve(model)
        reference, path, asked = reference_of(file), str(file.path), {"lora": None} | asked
    refusal = ServerError("No server is running. Start one: localspec serve --detach")
    # A server of one model refuses any other, where the rest would load a second copy of it.
    for server in sorted(_ready(report), key=lambda server: not server.only):
        try:
            return _opened(server, report, reference, path, asked)
        except ServerError as error:
            if not (isinstance(error.__cause__, ConnectionError) and _ends(server, report)):
                refusal = error
    raise refusal


def _ready(report: Report) -> list[Instance]:
    """The running servers, once they have loaded the models that they start with."""
    while True:
        servers = instances.running()
        if all(server.ready or instances.is_suspended(server.process) for server in servers):
            return servers
        report(Progress("load", "the server's model"))
        time.sleep(POLL_SECONDS)


def _ends(server: Instance, report: Report) -> bool:
    """Waits for a server that has closed its port, so that the next load finds the memory free."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while any(each.port == server.port for each in instances.running()):
        if time.monotonic() > deadline:
            return False
        report(Progress("check", "whether the server has ended"))
        time.sleep(POLL_SECONDS)
    return True


def _opened(server: Instance, report: Report, *arguments: Any) -> Model:
    connection = ServerConnection(server.port)
    try:
        return ConnectedModel(connection, connection.start("open", *arguments).wait(report))
    except BaseException:
        connection.hang_up()
        raise
