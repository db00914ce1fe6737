"""These checks run in the child processes of `doctor --report`, and end in every way."""

import atexit
import ctypes
import os
import subprocess
import sys
import time

from localspec.doctor.results import Check, CheckFailed


def check(name, device=""):
    return Check(name, f"{__name__}:{name}", device)


def passes(job):
    print("Words on stdout, as a driver may print them")
    (job.folder / "doctor-any.gguf").write_bytes(b"GGUF")
    job.write("A line")
    return "Fine."


def fails(job):
    raise CheckFailed("Not fine.")


def crashes(job):
    job.step("reading address 0")
    job.write("So far")
    # ctypes would turn a fault into an exception on Windows.
    os.abort() if os.name == "nt" else ctypes.string_at(0)


def crashes_at_exit(job):
    atexit.register(os.abort)
    return "Fine."


def hangs(job):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    job.write(str(child.pid))
    job.step("sleeping")
    time.sleep(600)


def leaks(job):
    """Says what the variable LEAK holds in every way that a check can."""
    from localspec.backend.ffi import native
    from localspec.doctor import models

    words = os.environ["LEAK"][::-1]
    models.start_llama_cpp(job)
    native.log(4, f"llama_model_load: {words}\n".encode(), None)
    job.note(words)
    raise OSError(words)
