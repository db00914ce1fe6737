"""Corrects the free memory that Metal reports, which ignores what other programs hold.

macOS counts their buffers as wired only while they are in use. So each of our own processes also
writes a file that says what it has loaded.
"""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from localspec.backend.ffi import host_memory
from localspec.backend.ffi.layout import Device
from localspec.loading import hardware
from localspec.loading.placement.search import HOST_SHARE
from localspec_registry import folders


def _folder() -> Path:
    return folders.cache() / "metal.v1"


@contextlib.contextmanager
def record_usage(model: Path, weights: int, total: int) -> Iterator[None]:
    """Keeps a note that we hold `total` bytes on the GPU, of which `weights` are mapped."""
    note, started = _folder() / f"{uuid.uuid4().hex}.json", psutil.Process().create_time()
    fields = {"pid": os.getpid(), "started": started, "model": os.path.realpath(model)}
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(fields | {"weights": weights, "total": total}), "utf-8")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            note.unlink()


def with_real_free_memory(found: Sequence[Device], model: Path) -> list[Device]:
    """The devices, with Metal's free memory corrected for loading this model."""
    return [_reduced(device, model) if device.metal else device for device in found]


def _reduced(device: Device, model: Path) -> Device:
    held = shared = 0
    for path, weights, total in _notes_of_others():
        held += total
        # Processes that map the same file share its pages.
        shared = max(shared, weights if path == os.path.realpath(model) else 0)
    unwired = int(HOST_SHARE * hardware.total_memory()) - host_memory.wired()
    free = min(device.free, min(device.free - held, unwired) + shared)
    return dataclasses.replace(device, free=max(0, free))


def _notes_of_others() -> Iterator[tuple[str, int, int]]:
    """A killed process leaves its note behind, and its id may be another's by now."""
    for note in _folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            fields = json.loads(note.read_bytes())
            pid, started = fields["pid"], fields["started"]
            if not psutil.pid_exists(pid) or abs(psutil.Process(pid).create_time() - started) > 2:
                note.unlink()
            elif pid != os.getpid():
                yield str(fields["model"]), int(fields["weights"]), int(fields["total"])
