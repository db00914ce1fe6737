"""A model that has been closed leaves nothing behind."""

import gc
import shutil
import sys
import threading
import weakref
from pathlib import Path

import localspec
from localspec.api.model import engine_of
from tests.support.processes import wait_until
from tests.support.systems import held_files


def test_closing_frees_the_engine_its_thread_and_its_files(files, tmp_path):
    paths = [Path(shutil.copy(files[name], tmp_path)) for name in ("target", "good")]
    threads = set(sys._current_frames())
    with localspec.load(*paths, threads=1) as model:
        model.chat("Hi", max_tokens=8).text()
        engine = weakref.ref(engine_of(model))
        assert held_files(paths) == paths
        assert engine_of(model).thread.call(threading.get_ident) != threading.get_ident()
    assert held_files(paths) == []
    del model
    wait_until(lambda: set(sys._current_frames()) <= threads)
    gc.collect()
    assert engine() is None
