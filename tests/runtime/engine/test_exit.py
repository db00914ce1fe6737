"""A program ends while other threads are at work. Nothing is taken from under them."""

import subprocess
import sys

import psutil

from tests.support import vision
from tests.support.planning import EXACT
from tests.support.systems import windows_lacks


def printed(program, *flags):
    command = [sys.executable, *flags, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_an_idle_guarded_process_is_ended():
    program = """
import os
from localspec.backend.guarded import Guarded
print(Guarded().call(60, os.getpid))
"""
    [child] = printed(program, "-W", "always::ResourceWarning")
    assert not psutil.pid_exists(int(child))


@windows_lacks("FIFOs")
def test_a_guarded_call_is_left_to_its_end(tmp_path):
    # The first hook to be registered is the last to run.
    assert printed(f"""
import atexit, os, pathlib, threading
from localspec.backend.guarded import Guarded
os.mkfifo(pipe := pathlib.Path({str(tmp_path / "pipe")!r}))
atexit.register(lambda: (os.write(end, b"whole"), os.close(end), thread.join(), process.stop()))
process = Guarded()
thread = threading.Thread(target=lambda: print(process.call(60, pipe.read_text)), daemon=True)
thread.start()
end = os.open(pipe, os.O_WRONLY)
""") == ["whole"]


def test_an_image_is_not_freed_while_it_is_read(tmp_path):
    path = vision.write_model(tmp_path / "model", "qwen2vl", context=1024, layers=2)
    said = printed(f"""
import contextlib, threading, time, localspec
from localspec.api.model import engine_of
from localspec.backend import projector

def read(*_):
    begun.set()
    while not worker.closed:
        time.sleep(0.01)
    print("read")

def answer():
    with contextlib.suppress(localspec.LocalspecError):
        reply.text()

begun, projector.Projector.read = threading.Event(), read
projector.mtmd().mtmd_input_chunks_free = lambda _: print("freed")
model = localspec.load({str(path)!r}, None, **{EXACT})
worker, reply = engine_of(model).worker, model.chat("What?", images=[{vision.picture(1)!r}])
threading.Thread(target=answer, daemon=True).start()
begun.wait()
""")
    assert said[0] == "read"
