"""Test-loads each model file once in a sandbox, because llama.cpp aborts at many header values.

Only a crash fails the test. A file that llama.cpp merely refuses passes, and so does any file if
the child cannot run.
"""

import itertools
import signal
import threading
from collections.abc import Sequence
from pathlib import Path

from localspec.backend import sandbox
from localspec.backend.ffi import host_memory, native
from localspec.backend.model.preflight_child import Preflight
from localspec.errors import LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec_registry.metadata import model_arch, modelfile
from localspec_registry.storage import Cache

# Windows has no signals, and gives a crash a status above Python's own 1.
_FAULTS = (signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
# A first load makes several tests, and a child takes longer to start than most of them do.
_LINGER_SECONDS = 10.0
_STORED = Cache("trials", version=1)
_passed: dict[str, object] = {}
_idle_sandboxes: list[sandbox.Sandbox] = []


def check_loadable(
    path: Path,
    threads: int,
    interrupt: Interrupt,
    computes: bool,
    head: Path | None = None,
    adapters: Sequence[Path] = (),
    projector: Path | None = None,
) -> None:
    """Only a test that `computes` reads the weights. The other files are tested with `path`."""
    files = [file for file in (path, head, *adapters, projector) if file]
    stamps = [modelfile.stamp(file) for file in files]
    # Weights that the system cannot keep in memory would be read from disk twice.
    computes &= sum(size for size, _ in stamps) < host_memory.available()
    key = " ".join(["pass" if computes else "sizes", *map(str, files)])
    stamp = [native.VERSION, *itertools.chain(*stamps)]
    if _passed.get(key) == stamp or _STORED.read().get(key) == stamp:
        return
    # The child may have started in another folder.
    test = Preflight(path.absolute(), threads, computes, [each.absolute() for each in adapters])
    test.projector = projector and projector.absolute()
    if head:
        arch = model_arch.describe(head)
        test.head, test.head_kind = head.absolute(), arch.kind
        widest = max(arch.width, arch.target_width, arch.state_width)
        test.state_width = widest * max(1, len(arch.target_layers))
    try:
        if _run(test, interrupt):
            _passed[key] = stamp
            _STORED.update({key: stamp})
    except sandbox.SandboxExit as crash:
        culprit = f"the head in {head}" if head else " or ".join(map(str, files[1:] or files))
        raise LoadError(
            f"llama.cpp crashes on {culprit} ({crash.reason:.300}). The file is damaged, or is for "
            "another version of llama.cpp. Try another copy of the model."
        ) from None


def _run(test: Preflight, interrupt: Interrupt) -> bool:
    """Raises `SandboxExit` if the files crash llama.cpp, and returns False at any other failure."""

    def check_interrupt(_: object) -> None:
        if interrupt.is_set():
            raise Interrupted

    try:
        process = _idle_sandboxes.pop()
    except IndexError:
        process = sandbox.Sandbox()
    has_started = False
    try:
        process.call(sandbox.UNLIMITED, native.start, on_progress=check_interrupt)
        has_started = True
        check_interrupt(None)
        process.call(sandbox.UNLIMITED, test.run, on_progress=check_interrupt)
        return True
    except sandbox.SandboxExit as ended:
        if has_started and (-ended.status in _FAULTS or ended.status > 1):
            raise
        return False
    except sandbox.SandboxError:
        return False
    finally:
        _idle_sandboxes.append(process)
        timer = threading.Timer(_LINGER_SECONDS, process.stop_if_idle)
        timer.daemon = True
        timer.start()
