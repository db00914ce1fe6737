"""A program ends while other threads are at work. Nothing is taken from under them."""

import subprocess
import sys

import psutil
import pytest

from tests.support import vision
from tests.support.planning import EXACT
from tests.support.systems import windows_lacks


def printed(program, *flags):
    # The program may be too long for Windows's command line.
    command = [sys.executable, *flags, "-"]
    done = subprocess.run(
        command, input=program, capture_output=True, encoding="utf-8", timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_an_idle_sandboxed_process_is_ended():
    program = """
import os
from localspec.backend.sandbox import Sandbox
print(Sandbox().call(60, os.getpid))
"""
    [child] = printed(program, "-W", "always::ResourceWarning")
    assert not psutil.pid_exists(int(child))


@windows_lacks("FIFOs")
def test_a_sandboxed_call_is_left_to_its_end(tmp_path):
    # The first hook to be registered is the last to run.
    assert printed(f"""
import atexit, os, pathlib, threading
from localspec.backend.sandbox import Sandbox
os.mkfifo(pipe := pathlib.Path({str(tmp_path / "pipe")!r}))
atexit.register(lambda: (os.write(end, b"whole"), os.close(end), thread.join(), process.stop()))
process = Sandbox()
thread = threading.Thread(target=lambda: print(process.call(60, pipe.read_text)), daemon=True)
thread.start()
end = os.open(pipe, os.O_WRONLY)
""") == ["whole"]


def test_an_image_is_not_freed_while_it_is_prefilled(tmp_path):
    path = vision.write_model(tmp_path / "model", "qwen2vl", context=1024, layers=2)
    said = printed(f"""
import contextlib, threading, time, localspec
from localspec.api.model import engine_of
from localspec.backend.model import projector

def read(*_):
    begun.set()
    while not worker.closed:
        time.sleep(0.01)
    print("read")

def answer():
    with contextlib.suppress(localspec.LocalspecError):
        reply.text()

begun, projector.Projector.decode = threading.Event(), read
projector.mtmd().mtmd_input_chunks_free = lambda _: print("freed")
model = localspec.load({str(path)!r}, None, **{EXACT})
worker, reply = engine_of(model).thread, model.chat("What?", images=[{vision.picture(1)!r}])
threading.Thread(target=answer, daemon=True).start()
begun.wait()
""")
    assert said[0] == "read"


# Metal aborts a process that ends with a buffer allocated.
COUNTING = """
import atexit
held = set()
atexit.register(lambda: print(len(held), "left"))
import contextlib, threading, time, localspec
from localspec.backend.model import preflight
from localspec.backend.ffi.binding import llama_cpp

def counted(making, freeing):
    make, free = getattr(llama_cpp, making), getattr(llama_cpp, freeing)
    setattr(llama_cpp, making, lambda *given: (held.add(made := make(*given)), made)[1])
    setattr(llama_cpp, freeing, lambda made: (held.remove(made), free(made)))

counted("llama_model_load_from_file", "llama_model_free")
counted("llama_init_from_model", "llama_free")
preflight.check_loadable = lambda *_, **__: None
"""
ENDINGS = {
    "never closed": """
model = localspec.load(target, draft, threads=1)
model.embed("Some text")
next(iter(reply := model.complete("Once", max_tokens=500)))
""",
    "a load that fails late": """
from localspec.engine import core
core.MultiModalProcessor = None
with contextlib.suppress(TypeError):
    localspec.load(target, draft, threads=1)
""",
    "a load under way": """
from localspec.loading import loader

def slowly(member, weights, interrupt, contexts):
    loading.set()
    while not interrupt.is_set():
        time.sleep(0.01)
    return real(member, weights, interrupt, contexts)

def load():
    with contextlib.suppress(Exception):
        localspec.load(target, draft, threads=1)

loading, real, loader.LoadedModel = threading.Event(), loader.LoadedModel, slowly
threading.Thread(target=load, daemon=True).start()
loading.wait()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_weights_or_contexts_are_left_at_exit(files, ending):
    paths = f"target, draft = {str(files['target'])!r}, {str(files['good'])!r}"
    assert printed(COUNTING + paths + ENDINGS[ending]) == ["0 left"]
