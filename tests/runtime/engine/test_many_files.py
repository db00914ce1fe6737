"""The work of the prompt cache on disk does not grow with the number of its files."""

import math
from unittest import mock

import pytest

from localspec.backend.kv.states import SeqState
from localspec.engine.cache import disk, host
from localspec.engine.cache.disk import DiskPromptCache
from localspec.engine.cache.host import CacheKey, PromptCache


@pytest.fixture(autouse=True)
def never_due(monkeypatch):
    monkeypatch.setattr(disk, "RELIST_SECONDS", math.inf)


def prompt(number):
    return [0] * 20 + [number] * 280


def cache_of(numbers, limit=10**9, key="key"):
    cache = PromptCache(0, DiskPromptCache(key, limit), can_seq_rm=True)
    for number in numbers:
        put(cache, number)
    return cache


def put(cache, number):
    cache.put(SeqState(prompt(number), bytes(9000), {}, b""), CacheKey(""))


def test_a_request_lists_nothing_and_compares_few(monkeypatch):
    cache = cache_of(range(0, 400, 2))
    monkeypatch.setattr(disk, "_files", listing := mock.Mock(wraps=disk._files))
    monkeypatch.setattr(host, "shared_length", comparing := mock.Mock(wraps=host.shared_length))
    assert cache.find(prompt(201), None, 20, 999) is None
    put(cache, 201)
    assert (listing.call_count, comparing.call_count <= 100) == (0, True)
    for number in 0, 200, 201, 398:
        assert cache.find([*prompt(number), 7], None, 20, 999).tokens == prompt(number)


def test_the_least_recently_used_go_and_all_models_count_by_the_end():
    cache = cache_of(range(30), limit := 400_000)
    assert cache.find(prompt(0), None, 20, 999)
    cache_of(range(5), key="other")
    for number in range(30, 50):
        put(cache, number)
    cache.trim_disk()
    assert limit - 12_000 < sum(disk.sizes()) <= limit
    assert [bool(cache.find(prompt(n), None, 20, 999)) for n in (0, 1, 49)] == [True, False, True]


def test_the_changes_of_other_processes_are_met(monkeypatch):
    cache = cache_of(range(30))
    disk.clear()
    assert cache.wants(prompt(1), CacheKey(""))
    assert cache.find(prompt(2), None, 20, 999) is None
    cache_of([99])
    monkeypatch.setattr(disk, "RELIST_SECONDS", -1)
    assert cache.find(prompt(99), None, 20, 999).tokens == prompt(99)
