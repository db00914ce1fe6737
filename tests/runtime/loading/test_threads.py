"""The number of threads, chosen on a scripted clock."""

import itertools
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.loading import hardware, load_plan, threads
from localspec.loading.profile import CURVES
from localspec.loading.threads import fastest
from tests.support import tiny


def choose(seconds, disturbances=()):
    """The choice, and the seconds of each pass. Disturbances multiply those in turn."""
    factors, passes = itertools.chain(disturbances, itertools.repeat(1)), []

    def seconds_on(count):
        passes.append(seconds[count] * next(factors))
        return passes[-1]

    return fastest(list(seconds), seconds_on), passes


@pytest.mark.parametrize("unit", [0.001, 0.1])
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({6: 1.0, 14: 0.8, 20: 0.7}, 20),
        ({6: 1.0, 14: 0.7, 20: 3.0}, 14),
        ({16: 1.0, 32: 1.2, 8: 0.85}, 8),
        ({6: 1.0, 14: 0.93, 20: 1.0}, 6),
    ],
)
def test_only_a_clear_win_replaces_the_default(times, expected, unit):
    assert choose({count: unit * time for count, time in times.items()})[0] == expected


def test_noise_seldom_replaces_the_default_or_hides_a_win():
    noise = np.random.default_rng(0).lognormal(0, 0.05, (200, 40))
    assert sum(choose({4: 0.1, 8: 0.1, 2: 0.1}, each)[0] != 4 for each in noise) == 0
    assert sum(choose({4: 0.1, 8: 0.07, 2: 0.1}, each)[0] == 8 for each in noise) == 200


@pytest.mark.parametrize("at", range(11))
def test_one_disturbed_pass_changes_nothing(at):
    assert choose({4: 0.1, 8: 0.1}, [1] * at + [5])[0] == 4
    assert choose({4: 0.1, 8: 0.07}, [1] * at + [5])[0] == 8


def test_losers_are_dropped_after_two_rounds():
    assert len(choose({4: 0.1, 8: 0.1, 16: 0.2})[1]) == 7


@pytest.mark.parametrize("seconds", [0.3, 1, 4, 20])
def test_a_slow_model_is_not_timed_for_long(seconds):
    _, passes = choose({4: seconds, 8: seconds / 2, 16: seconds / 2})
    assert sum(passes) <= max(6, seconds)


@pytest.fixture
def clock(monkeypatch):
    """A machine with choices of 1, 2 and 3 threads, whose passes are quickest on 2."""
    clock = SimpleNamespace(now=0.0, tried=[])
    use_threads = LlamaContext.use_threads

    def noting(context, count):
        clock.tried.append(count)
        use_threads(context, count)

    def read():
        clock.now += {1: 0.1, 2: 0.06, 3: 0.08}[clock.tried[-1]]
        return clock.now

    monkeypatch.setattr(LlamaContext, "use_threads", noting)
    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=read))
    monkeypatch.setattr(hardware, "thread_choices", lambda: (1, 2, 3))
    monkeypatch.setattr(hardware, "is_busy", lambda: False)
    return clock


def threads_of(files, **options):
    with localspec.load(files["target"], files["good"], **options) as model:
        engine = engine_of(model)
        [count] = {each.settings.threads for each in (engine.target, engine.drafts[0].context)}
        return count


def test_the_choice_serves_the_draft_too_and_is_made_once(files, clock):
    assert threads_of(files) == 2
    assert set(clock.tried) == {1, 2, 3}
    clock.tried.clear()
    assert (threads_of(files), clock.tried) == (2, [])
    assert threads_of(files, threads=3) == 3


@pytest.mark.parametrize(("options", "expected"), [({"threads": 3}, 3), ({"kernels": "off"}, 1)])
def test_nothing_is_timed_for_a_given_number_or_without_the_kernels(
    files, clock, options, expected
):
    assert (threads_of(files, **options), clock.tried) == (expected, [])


def test_a_busy_machine_puts_the_choice_off(files, clock, monkeypatch):
    monkeypatch.setattr(hardware, "is_busy", lambda: True)
    assert (threads_of(files), clock.tried) == (1, [])
    monkeypatch.setattr(hardware, "is_busy", lambda: False)
    assert threads_of(files) == 2


@pytest.mark.parametrize("stored", [0, 999, True, "2", [2]])
def test_a_damaged_choice_is_made_again(files, clock, stored):
    threads_of(files)
    CURVES.update({key: stored for key, value in CURVES.read().items() if value == 2})
    assert threads_of(files) == 2


def test_the_choice_outlasts_a_growing_context(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(load_plan, "CONTEXTS", (256,))
    path = tiny.random_model(tmp_path / "long.gguf", context=1024)
    with localspec.load(path, None) as model:
        before = engine_of(model).target
        model.complete("a" * before.size, max_tokens=1).text()
        after = engine_of(model).target
        assert (after.size > before.size, after.settings.threads) == (True, 2)


def windows_cores(*classes):
    return b"".join(struct.pack("<IIBB38x", 0, 48, 0, speed) for speed in classes)


@pytest.mark.parametrize(
    ("fast", "records", "physical", "logical", "allowed", "expected"),
    [
        (8, b"", 12, 12, 12, (8, 12)),
        (6, b"", 14, 20, 20, (6, 14, 20)),
        (0, windows_cores(*[2] * 6, *[1] * 8, 0, 0), 16, 22, 22, (16, 6, 14, 22)),
        (0, windows_cores(*[0] * 16), 16, 32, 32, (16, 32, 8)),
        (6, b"", 14, 20, 4, (4,)),
        (0, b"", 2, 2, 2, (2,)),
    ],
    ids=["a Mac", "Intel on Linux", "Intel on Windows", "AMD on Windows", "pinned", "two cores"],
)
def test_the_choices_follow_the_processor(
    tmp_path, monkeypatch, fast, records, physical, logical, allowed, expected
):
    counts = {False: physical, True: logical}
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "_fast_cores", lambda: fast)
    monkeypatch.setattr(hardware, "_windows_cores", lambda: records)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: counts[logical])
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert hardware.thread_choices() == expected
