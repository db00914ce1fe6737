"""Each server leaves a file with its address, by which the user's commands find it."""

import contextlib
import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from localspec_registry import folders, private, storage

PRIVATE_HOST = "127.0.0.1"


@dataclass(frozen=True)
class PrivatePort:
    """Where `connect` reaches a server, and the key that each end shows to the other."""

    version: str
    number: int
    client_key: str
    server_key: str


@dataclass(frozen=True)
class Instance:
    """A running server. It is not `ready` while it loads the model of `serve MODEL`.

    That model's name is `only`, and `drafts` has those of its drafts.
    """

    process: psutil.Process
    url: str
    ready: bool
    only: str | None
    drafts: list[str]
    port: PrivatePort | None


class Announcement:
    """This process's file, which is private. A server that cannot write it serves all the same."""

    def __init__(self, url: str) -> None:
        self._file, self._lock = folder() / f"{os.getpid()}.json", threading.Lock()
        self._facts: dict[str, Any] = {"started": psutil.Process().create_time()}
        self.update(url=url, ready=False)

    def update(self, **facts: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._facts |= facts
            private.mkdir(self._file.parent)
            scratch = self._file.with_suffix(".part")
            with open(scratch, "w", encoding="utf-8", opener=private.opener) as file:
                json.dump(self._facts, file, default=vars)
            storage.replace(scratch, self._file)

    def renew(self) -> None:
        """Writes the file again if the cache folder has been emptied, or the clock was set."""
        started = self._facts["started"]
        if sys.platform == "linux":  # There a process's start moves with the clock.
            started = psutil.Process().create_time()
        if started != self._facts["started"] or not os.path.exists(self._file):
            self.update(started=started)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            storage.delete(self._file)


def folder() -> Path:
    return folders.cache() / "servers.v1"


def running() -> list[Instance]:
    found = []
    for file in sorted(folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            facts = json.loads(file.read_bytes())
            if process := process_of(int(file.stem), facts["started"]):
                state = facts.get("ready", True), facts.get("only"), facts.get("drafts", [])
                port = PrivatePort(**facts["port"]) if facts.get("port") else None
                found.append(Instance(process, str(facts["url"]), *state, port))
    return found


def process_of(pid: int, started: float) -> psutil.Process | None:
    """A killed server leaves its file behind, and its id may be another process's by now."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(process.create_time() - started) < 2 and is_alive(process):
            return process
    return None


def is_suspended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
