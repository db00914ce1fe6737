"""The real command in a process of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "localspec_tui"]


def localspec_command(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextlib.contextmanager
def worker(threads=1):
    """It has a home of its own, as on another machine, and its key is in the environment."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        there = os.environ | {"LOCALSPEC_HOME": home}
        with started("worker", "--port", port, "--threads", threads, env=there) as process:
            if b"no RPC" in (line := process.stderr.readline()) and not os.environ.get("CI"):
                pytest.skip("this build of llama.cpp has no RPC")
            assert b"Lending" in line
            key = Path(home, "keys/worker.key").read_text().strip()
            patch.setenv("LOCALSPEC_RPC_KEY", key, prepend=",")
            yield f"127.0.0.1:{port}"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
