"""A model that has been closed leaves nothing behind."""

import gc
import shutil
import sys
import threading
import weakref

import psutil

import localspec
from localspec.api.model import engine_of
from tests.support.processes import wait_until


def held_files(folder):
    """Returns the files of the folder that this process has open or mapped."""
    process = psutil.Process()
    mapped = process.memory_maps() if hasattr(process, "memory_maps") else []  # macOS has none.
    return [each.path for each in (*process.open_files(), *mapped) if folder.name in each.path]


def test_closing_frees_the_engine_its_thread_and_its_files(files, tmp_path):
    target, draft = (shutil.copy(files[name], tmp_path) for name in ("target", "good"))
    threads = set(sys._current_frames())
    with localspec.load(target, draft, threads=1) as model:
        model.chat("Hi", max_tokens=8).text()
        engine = weakref.ref(engine_of(model))
        assert held_files(tmp_path)
        assert engine_of(model).thread.call(threading.get_ident) != threading.get_ident()
    assert held_files(tmp_path) == []
    del model
    wait_until(lambda: set(sys._current_frames()) <= threads)
    gc.collect()
    assert engine() is None
