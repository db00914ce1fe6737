"""The child processes keep their limits, and their parent's Python, on every system."""

import ctypes
import faulthandler
import os
import re
import subprocess
import sys

import pytest

from localspec.backend import sandbox
from localspec_registry import children
from tests.support.processes import INTERRUPTIBLE, press_ctrl_c
from tests.support.systems import wine_lacks


@pytest.fixture
def process():
    yield (running := sandbox.Sandbox())
    running.stop()


def test_a_child_is_the_process_that_was_started_and_has_the_same_packages():
    command = [sys.executable, "-c", "import os, sys; print(os.getpid(), ascii(sys.prefix))"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **children.options()) as child:
        assert child.stdout.read().decode().strip() == f"{child.pid} {sys.prefix!a}"


def test_every_byte_passes_both_ways(process):
    assert process.call(60, bytes, bytes(range(256)) + b"\r\n") == bytes(range(256)) + b"\r\n"


@pytest.mark.parametrize("crash", [(os.abort,), (faulthandler._sigsegv,), (ctypes.string_at, 8)])
def test_a_crash_ends_the_child_and_the_next_call_has_another(process, crash):
    first = process.call(60, os.getpid)
    with pytest.raises(sandbox.SandboxError, match="status"):
        process.call(60, *crash)
    assert process.call(60, os.getpid) != first


@pytest.mark.parametrize(
    "call",
    [
        pytest.param((exec, "while True: pass", {}), id="that gives up the GIL"),
        pytest.param(
            (re.match, "(a*)*b", "a" * 99),
            id="that keeps the GIL",
            marks=wine_lacks("limit on a job's processor time"),
        ),
    ],
)
def test_an_endless_call_is_ended(process, call):
    with pytest.raises(sandbox.SandboxError, match="processor time"):
        process.call(0.2, *call)


def test_ctrl_c_reaches_the_program_and_not_its_child():
    program = """
import os, time
from localspec.backend.sandbox import Sandbox
first = (process := Sandbox()).call(60, os.getpid)
try:
    print("ready", flush=True)
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    print(process.call(60, time.sleep, 0.2) or process.call(60, os.getpid) == first)
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **INTERRUPTIBLE) as parent:
        assert parent.stdout.readline().strip() == b"ready"
        press_ctrl_c(parent)
        assert parent.stdout.read().strip() == b"True"
