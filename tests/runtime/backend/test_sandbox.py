"""The child processes keep their limits, and their parent's Python, on every system."""

import ctypes
import faulthandler
import gc
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from localspec.backend import children, sandbox
from localspec.backend.chat import shim
from tests.support import tiny
from tests.support.processes import INTERRUPTIBLE, press_ctrl_c, wait_until
from tests.support.systems import only_windows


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
        pytest.param((re.match, "(a*)*b", "a" * 99), id="that keeps the GIL"),
    ],
)
def test_an_endless_call_is_ended(process, call, monkeypatch):
    process.call(60, os.getpid)
    monkeypatch.setattr(sandbox, "_START_SECONDS", 0)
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


def test_a_child_that_ended_while_idle_is_replaced(process):
    child = psutil.Process(process.call(60, os.getpid))
    child.kill()
    wait_until(lambda: not process.generation)
    assert process.call(60, os.getpid) != child.pid


def test_progress_arrives_in_order_and_raising_cancels_the_call(process):
    heard = []
    program = "from localspec.backend.sandbox import report; report(1); report(2)"
    process.call(60, exec, program, {}, on_progress=heard.append)
    assert heard == [1, 2]

    def cancel(_):
        raise BrokenPipeError("the caller's own")

    child = process.call(60, os.getpid)
    with pytest.raises(BrokenPipeError, match="the caller's own"):
        process.call(sandbox.UNLIMITED, time.sleep, 600, on_progress=cancel)
    assert not psutil.pid_exists(child)


@pytest.mark.parametrize(
    "code",
    ["time.sleep(600)", pytest.param("re.match('(a*)*b', 'a' * 99)", marks=only_windows)],
)
def test_an_unlimited_call_ends_with_its_parent(code):
    code = f"import re, time, localspec.backend.sandbox as box; box.report(1); {code}"
    program = f"""
import os
from localspec.backend.sandbox import UNLIMITED, Sandbox
print((process := Sandbox()).call(60, os.getpid), flush=True)
process.call(UNLIMITED, exec, {code!r}, {{}}, on_progress=lambda begun: begun and os._exit(0))
"""
    child = int(subprocess.check_output([sys.executable, "-c", program]))

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


# A process that was interrupted before it could be waited for is reported when it is collected.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("state", ["running", pytest.param("not started", marks=pytest.mark.slow)])
def test_the_next_call_works_after_ctrl_c_at_any_point(process, request, state):
    # Python drops whatever is raised in the collector's callbacks.
    gc.disable()
    request.addfinalizer(gc.enable)
    places, known = set(), -1

    def strike(frame, event, argument):
        place = frame.f_code, frame.f_lasti, event
        if event in ("call", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    def call_and_stop():
        """Stopping waits for the child, which hangs if a lock has stayed held."""
        answer = process.call(60, str, "next")
        child = process.generation.process
        process.stop()
        return answer, child.returncode is not None

    with ThreadPoolExecutor(1) as other_thread:
        while len(places) > known:
            known = len(places)
            if state == "running":
                process.call(60, str)
            sys.setprofile(strike)
            try:
                process.call(60, str, "interrupted")
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert other_thread.submit(call_and_stop).result(60) == ("next", True)
    reached = {code.co_name for code, *_ in places}
    assert ("poll" if state == "running" else "_execute_child") in reached


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_next_reply_works_after_ctrl_c_inside_the_poll_of_a_child(load, tmp_path):
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["It ", "works"]))
    assert model.chat("Hi").text() == "It works"

    def strike(frame, event, argument):
        """On POSIX, the first C function that this calls takes a lock."""
        if event == "c_return" and frame.f_code.co_name == "_internal_poll":
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.chat("Hi").text()
    finally:
        sys.setprofile(None)
    assert model.chat("Hi").text() == "It works"
    shim.process.stop()
