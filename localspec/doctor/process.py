"""This module starts a check's child process, and notices if it crashes or hangs.

`Sandbox` cannot do this job. It hides the GPUs, leaves the limits to the child, which a stuck
driver may freeze, and skips the exit handlers, in which a back end may abort.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import psutil

from localspec.backend import children
from localspec.doctor.results import CheckResult

# A GPU's driver may first have to compile its kernels, and says nothing meanwhile.
SILENCE_SECONDS = 120.0
_LOG_BYTES = 100_000


def run(
    result: CheckResult, folder: Path, seconds: float, stepped: Callable[[str], object]
) -> None:
    """Fills in the result as the check goes on, so that Ctrl+C leaves what it has found so far."""
    check, began = result.check, time.monotonic()
    arguments = check.function, str(folder), check.device, str(seconds)
    # Its caches and its children's files go into the folder too.
    own = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))
    own |= {"LOCALSPEC_HOME": str(folder / "home"), "GGML_NO_BACKTRACE": "1"}
    own |= {"PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryFile(dir=folder) as log:
        child = subprocess.Popen(
            children.command("localspec.doctor.job", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            **children.options(variables=own),
        )
        try:
            _follow(child, result, stepped)
        finally:
            _end(child)
            result.seconds, result.log = time.monotonic() - began, _tail(log)


def _follow(
    child: subprocess.Popen[bytes], result: CheckResult, stepped: Callable[[str], object]
) -> None:
    lines = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read, args=(child.stdout, lines), daemon=True).start()
    doing, heard, verdict = "starting", time.monotonic(), None
    closed = False
    while not closed or child.poll() is None:
        if time.monotonic() - heard > SILENCE_SECONDS:
            result.state = "hung"
            result.summary = f"No progress for {SILENCE_SECONDS:.0f} s while {doing}."
            return
        try:
            # On Windows, Ctrl+C does not end a wait.
            line = lines.get(timeout=0.05)
        except queue.Empty:
            continue
        closed, heard = not line, time.monotonic()
        match _parsed(line):
            case ["step", doing]:
                stepped(doing)
            case ["line", text]:
                result.lines.append(text)
            case ["note", text]:
                result.notes.append(text)
            case ["gpu", name]:
                result.gpus.append(name)
            case ["passed" | "skipped" | "failed" as state, summary]:
                doing, verdict = "exiting", (state, summary)
    # A back end that aborts only as the process exits would do so after every command.
    if child.returncode or not verdict:
        before = f" Before that: {verdict[1]}" if verdict else ""
        result.state = "crashed"
        result.summary = f"{_cause(child.returncode)} while {doing}.{before}"
    else:
        result.state, result.summary = verdict


def _read(pipe: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _parsed(line: bytes) -> list[str]:
    """Returns a message, or [] for a line that a crash cut short or that start-up printed."""
    with contextlib.suppress(ValueError):
        if isinstance(message := json.loads(line), list):
            return message
    return []


def _cause(status: int) -> str:
    """Names an exit status. Windows has no signals, and gives a fault's code, as 0xc0000005."""
    if status < 0:
        return signal.strsignal(-status) or f"Signal {-status}"
    return f"Status {status:#x}" if status > 255 else f"Status {status}"


def _end(child: subprocess.Popen[bytes]) -> None:
    """Kills the child and its own children, whose open files Windows would not let us delete."""
    family = []
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    # A process that is stuck in a driver may not even die.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(10)
    psutil.wait_procs(family, timeout=2)


def _tail(log: IO[bytes]) -> str:
    """Returns the log's end in whole lines, since the redactor would miss a part of a name."""
    start = log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
    text = log.read().decode(errors="replace")
    return text.partition("\n")[2] if start else text
