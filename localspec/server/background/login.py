"""Installs, starts, pauses and removes the server that runs at login.

The system's service knows only Python's path and that of a private file, which has the server's
flags, variables and key. So those need no quoting, and no other user can read them.
"""

import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from localspec.api.remote import instances
from localspec.api.remote.instances import Instance
from localspec.server import control
from localspec.server.background import log
from localspec.server.background.launch import Launch, runs, wait_until_serving
from localspec.server.background.manager import ServiceManager
from localspec_registry import folders, private, storage
from localspec_registry.errors import LocalspecError, StorageError

_VERSION = 1
_MODULE = "localspec.server.background"
# macOS keeps a launch agent out of these folders.
_ON_A_MAC = " and is not installed in Desktop, Documents or Downloads"
# A service does not get the shell's environment. These find files, libraries and devices.
_KEPT_VARIABLES = (
    *("LOCALSPEC_", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "LD_LIBRARY_PATH"),
    *("HF_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS", "LLAMA_", "GGML_", "OMP_"),
    *("CUDA_", "HIP_", "HSA_", "ROCR_", "VK_"),
)


def manager() -> ServiceManager:
    """Each `LOCALSPEC_HOME` has a service of its own."""
    name = "localspec"
    if os.environ.get("LOCALSPEC_HOME"):
        name += "-" + hashlib.sha256(os.fsencode(folders.data())).hexdigest()[:8]
    if sys.platform == "win32":
        from localspec.server.background.windows import RunKeyValue

        return RunKeyValue(name)
    elif sys.platform == "darwin":
        from localspec.server.background.launchd import LaunchAgent

        return LaunchAgent(name, os.getuid())
    else:
        from localspec.server.background.systemd import SystemdUnit

        return SystemdUnit(name)


def install(launch: Launch) -> list[str]:
    """Replaces any earlier service, and gives the server's log once it answers.

    If the server does not start, the earlier service comes back.
    """
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    earlier = {}
    with contextlib.suppress(StorageError):
        earlier = storage.read(_record(), _VERSION)
    try:
        return _replace(dataclasses.replace(launch, variables=kept | launch.variables))
    except LocalspecError as error:
        outcome = "No server starts at login now."
        if earlier:
            with contextlib.suppress(LocalspecError):
                _replace(Launch(**earlier))
                outcome = "The earlier server runs again, and still starts at login."
        raise LocalspecError(f"{error}\n{outcome}") from error


def remove() -> bool:
    """Ends the service's server too. Gives whether there was a service."""
    record = _record()
    existed = record.exists()
    control.end(_own(instances.running()))
    manager().remove()
    storage.delete(record)
    storage.delete(_process_file(record))
    return existed


@contextlib.contextmanager
def pausing(servers: Sequence[Instance]) -> Iterator[None]:
    """For ending these servers. The service's would be restarted if it crashed as it ended."""
    is_among = bool(_own(servers))
    yield
    if is_among:
        manager().pause()


def pause_if_idle() -> None:
    """Cancels the restart of a server that has crashed, or ends one that has only just started."""
    if _record().exists() and not _own(instances.running()):
        manager().pause()


def start_saved(record: Path) -> None:
    """What the service runs. It does not have the user's variables, so it can find no folder."""
    if not (saved := storage.read(record, _VERSION)):
        sys.exit(f"{record} is missing. Run again: localspec serve --at-login")
    launch = Launch(**saved)
    # Windows cannot replace a process, and has nothing that watches this one.
    process = psutil.Process(launch.spawn().pid if sys.platform == "win32" else None)
    facts = {"pid": process.pid, "started": process.create_time()}
    storage.write(_process_file(record), _VERSION, facts)
    if sys.platform != "win32":
        launch.replace_this_process()


def _replace(launch: Launch) -> list[str]:
    remove()
    record, offset = _record(), log.size(Path(launch.log))
    try:
        private.mkdir(record.parent)
        storage.write(record, _VERSION, dataclasses.asdict(launch))
        private.restrict(record)
        manager().install([sys.executable, "-P", "-m", _MODULE, str(record)])
        if not control.wait_for(_process_file(record).exists):
            raise LocalspecError(
                f"The system has not started the service {manager().place}. Check that localspec "
                f"may run in the background{_ON_A_MAC if sys.platform == 'darwin' else ''}, "
                "or use --detach."
            )
        return wait_until_serving(_process(), Path(launch.log), offset)
    except BaseException:
        remove()
        raise


def _record() -> Path:
    return folders.data() / "login" / "server.json"


def _process_file(record: Path) -> Path:
    return record.with_name("process.json")


def _process() -> psutil.Process | None:
    with contextlib.suppress(StorageError, KeyError):
        facts = storage.read(_process_file(_record()), _VERSION)
        return instances.process_of(facts["pid"], facts["started"])
    return None


def _own(servers: Sequence[Instance]) -> list[Instance]:
    process = _process()
    return [server for server in servers if process and runs(process, server)]
