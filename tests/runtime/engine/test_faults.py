"""Ctrl+C at any instant, a fork, too little memory, and a loaded model's file that changes."""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import localspec
from localspec.backend.kv import states
from localspec.engine.cache.manager import KVCacheManager
from localspec.interrupt import Interrupt
from tests.support.planning import EXACT
from tests.support.systems import changes_a_loaded_file, held_files, windows_lacks
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 8, "seed": 1}


def test_ctrl_c_at_each_call_and_each_return_from_c(load, fresh, files, request):
    # Python drops whatever is raised in the collector's callbacks, of which Hypothesis has one.
    gc.disable()
    request.addfinalizer(gc.enable)
    model, expected = load(files["target"], files["good"]), fresh(files["target"], "Hi", **BRIEF)
    places, struck = set(), True

    def strike(frame, event, argument):
        place = frame.f_code, frame.f_lasti, event
        if event in ("call", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    while struck:
        known, reply = len(places), None
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(strike)
            try:
                reply = model.complete("Something else", stop="~~", **BRIEF)
                reply.text()
            finally:
                sys.setprofile(None)
            assert len(places) == known, "an interrupt was swallowed"
        struck = len(places) > known
        assert finished(model.complete("Hi", **BRIEF)).tokens == expected
        assert reply is None or finished(reply).finish_reason in ("cancelled", "length")
    assert len(places) > 100


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.8])
def test_ctrl_c_during_a_load(files, home, monkeypatch, share):
    looks, fatal, is_set = [], None, Interrupt.is_set

    def look(interrupt):
        looks.append(interrupt)
        if len(looks) == fatal:
            signal.raise_signal(signal.SIGINT)
            while not is_set(interrupt):
                time.sleep(0.001)
        return is_set(interrupt)

    paths = [files["target"], files["good"]]
    monkeypatch.setattr(Interrupt, "is_set", look)
    with localspec.load(*paths, **EXACT):
        assert held_files(paths) == paths
    shutil.rmtree(home)
    fatal, looks = int(share * len(looks)), []
    with pytest.raises(KeyboardInterrupt):
        localspec.load(*paths, **EXACT)
    assert len(looks) <= fatal + 1, "the load went on"
    assert held_files(paths) == []


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("fate", ["overwritten", "cut short", "replaced", "moved", "deleted"])
@changes_a_loaded_file
def test_a_loaded_file_meets_its_fate(load, fresh, files, tmp_path, role, fate):
    path = shutil.copy(files["target"], tmp_path / "loaded.gguf")
    model = load(path) if role == "target" else load(files["target"], path)
    finished(model.complete("Hi", **BRIEF))
    {
        "overwritten": lambda: shutil.copy(files["wrong"], path),
        "cut short": lambda: os.truncate(path, 100),
        "replaced": lambda: os.replace(shutil.copy(files["wrong"], tmp_path / "new"), path),
        "moved": lambda: path.rename(tmp_path / "moved"),
        "deleted": path.unlink,
    }[fate]()
    reply = model.complete(noise(30), **BRIEF)
    if fate in ("overwritten", "cut short"):
        with pytest.raises(localspec.LocalspecError, match=r"loaded\.gguf has changed"):
            reply.text()
    else:
        assert finished(reply).tokens == fresh(files["target"], noise(30), **BRIEF)


def test_a_sequence_that_there_is_no_memory_to_save_is_dropped(load, fresh, files, monkeypatch):
    def refuse(size):
        raise MemoryError

    monkeypatch.setattr(states, "_pages", refuse)
    model = load(files["target"])
    replies = [finished(model.complete(noise(300, seed), **BRIEF)) for seed in (1, 2, 1)]
    assert replies[2].stats.cached_tokens == 0
    assert replies[2].tokens == fresh(files["target"], noise(300, 1), **BRIEF)


def test_an_error_between_passes_reaches_the_reader(load, files, monkeypatch):
    model = load(files["target"])
    with monkeypatch.context() as patch:
        patch.delattr(KVCacheManager, "allocate")
        with pytest.raises(AttributeError, match="allocate"):
            model.complete("Hi").text()
    assert len(finished(model.complete("Hi", **BRIEF)).tokens) == 8


@windows_lacks("fork")
def test_a_child_that_is_forked_during_a_reply_can_use_the_model(files):
    program = f"""
import os, localspec
model = localspec.load({str(files["target"])!r}, None, **{EXACT | {"threads": 2}})
reply = model.complete("Hi", seed=1, max_tokens=60)
next(iter(reply))
if child := os.fork():
    os.waitpid(child, 0)
reply.text()
print(reply.tokens)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    in_child, in_parent = printed.splitlines()
    assert in_child == in_parent
    assert in_child.count(",") == 59
