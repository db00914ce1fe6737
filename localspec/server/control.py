"""Lets the user's commands end a server or unload its models, through files in a private folder.

Files reach a server that is still loading, and need no API key. Windows has no signal with which
to end another console's process gracefully. And no other process can be hit by mistake, since a
server only ever ends itself.
"""

import contextlib
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from localspec.api.remote import instances
from localspec.api.remote.instances import Announcement, Instance
from localspec_registry import storage
from localspec_registry.errors import LocalspecError, StorageError

# A server's last replies get a few seconds, and it may then write gigabytes of prompts to disk.
WAIT_SECONDS = 60.0
_POLL_SECONDS = 0.2
_VERSION = 1
Unload = Callable[[Sequence[str], bool], Future[list[str]]]


def end(servers: Sequence[Instance]) -> list[Instance]:
    """Asks the servers to end, and waits for them. Gives those that have not ended in time."""
    for server in servers:
        _stop_file(server.process.pid).touch()
    wait_for(lambda: not any(instances.is_alive(server.process) for server in servers))
    return [server for server in servers if instances.is_alive(server.process)]


def unload(server: Instance, names: Sequence[str], as_drafts: bool = False) -> list[str]:
    """Unloads these models once their replies have ended, and names those that were loaded.

    With `as_drafts`, also the models that they draft for.
    """
    request = instances.folder() / f"{server.process.pid}.{uuid.uuid4().hex}.unload"
    answer = request.with_suffix(".unloaded")
    storage.write(request, _VERSION, {"names": list(names), "as_drafts": as_drafts})
    try:
        if not wait_for(lambda: answer.exists() or not instances.is_alive(server.process)):
            raise LocalspecError(
                f"The server at {server.url} is still busy with the model. Try again when its "
                "replies have ended, or end it with: localspec stop"
            )
        return list(storage.read(answer, _VERSION).get("names", ()))
    finally:
        storage.delete(request)
        storage.delete(answer)


def wait_for(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class ControlListener:
    """The server's end: a thread that keeps it announced, and does what the files ask.

    It ends the server with a SIGTERM to its own process. `unload` is set once there is a pool.
    """

    def __init__(self, url: str) -> None:
        self._delete_files()  # An earlier process may have had the same id.
        self.announcement = Announcement(url)
        self.unload: Unload | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.announcement.close()
        self._delete_files()

    def _listen(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if os.path.exists(_stop_file(os.getpid())):
                signal.raise_signal(signal.SIGTERM)
                return  # A second signal would interrupt the closing of its models.
            self.announcement.renew()
            with contextlib.suppress(OSError, StorageError, KeyError):
                for request in instances.folder().glob(f"{os.getpid()}.*.unload"):
                    self._unload(request)

    def _unload(self, request: Path) -> None:
        def answer(done: Future[list[str]]) -> None:
            with contextlib.suppress(StorageError):
                if not done.cancelled():
                    names = {"names": done.result()}
                    storage.write(request.with_suffix(".unloaded"), _VERSION, names)

        if self.unload:
            asked = storage.read(request, _VERSION)
            storage.delete(request)
            self.unload(asked["names"], asked["as_drafts"]).add_done_callback(answer)

    def _delete_files(self) -> None:
        with contextlib.suppress(OSError):
            for file in instances.folder().glob(f"{os.getpid()}.*"):
                file.unlink()


def _stop_file(pid: int) -> Path:
    return instances.folder() / f"{pid}.stop"
