"""The real command in a process of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from localspec.backend import children
from tests.support.systems import WINDOWS

COMMAND = [sys.executable, "-m", "localspec_tui"]
# Keywords of `Popen` for a process that `press_ctrl_c` can reach without reaching the tests.
INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"process_group": 0}
_CTRL_C = """import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
attached = windows.AttachConsole(int(sys.argv[1])) and windows.SetConsoleCtrlHandler(None, True)
sys.exit(not (attached and windows.GenerateConsoleCtrlEvent(0, 0)))
"""


def localspec_command(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.contextmanager
def started(*arguments, variables=None, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = children.options(False, variables) | INTERRUPTIBLE | pipes | options
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def press_ctrl_c(process):
    """As in a terminal, it also reaches those of its children that are not shielded."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C, str(process.pid)], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)


def children_running(module, *arguments, parent=None):
    """The children that `children.command` has started on this module, with these arguments."""
    found = []
    for child in psutil.Process(parent).children():
        words = child.as_dict(["cmdline"])["cmdline"] or ()
        if f"from {module} import" in " ".join(words) and set(arguments) <= set(words):
            found.append(child)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextlib.contextmanager
def worker(threads=1):
    """It has a home of its own, as on another machine, and its key is in the environment."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        there = {"LOCALSPEC_HOME": home}
        with started("worker", "--port", port, "--threads", threads, variables=there) as process:
            if b"no RPC" in (line := process.stderr.readline()) and not os.environ.get("CI"):
                pytest.skip("this build of llama.cpp has no RPC")
            assert b"Lending" in line
            key = Path(home, "keys/worker.key").read_text("utf-8").strip()
            patch.setenv("LOCALSPEC_RPC_KEY", key, prepend=",")
            yield f"127.0.0.1:{port}"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
