"""Fixtures that put files on the hub, or keep them from being deleted."""

import time
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.repos import DRAFT, TARGET


@pytest.fixture(scope="session")
def big(tmp_path_factory):
    return tiny.random_model(tmp_path_factory.mktemp("big") / "big.gguf", width=256, layers=4)


@pytest.fixture
def published(hub, big, files):
    """The catalog's Qwen3 8B and its draft model are on the hub."""
    hub.put(TARGET.repo, TARGET.file, big)
    hub.put(DRAFT.repo, DRAFT.file, files["good"])


@pytest.fixture
def publish(hub, tmp_path):
    """Puts up a different model under each name."""

    def publish(*names):
        for number, name in enumerate(names):
            hub.put("a/b", name, tiny.random_model(tmp_path / "m.gguf", noise=0.1 * number))

    return publish


@pytest.fixture
def held_open(monkeypatch):
    """For each file's name, how often it will refuse to be replaced or deleted, as on Windows."""

    def refusing(action):
        def act(*paths, **options):
            if counts.get(name := paths[-1].name):
                counts[name] -= 1
                error = PermissionError(13, "The file is in use", str(paths[-1]))
                error.winerror = 32
                raise error
            return action(*paths, **options)

        return act

    counts = {}
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    for method in ("replace", "unlink"):
        monkeypatch.setattr(Path, method, refusing(getattr(Path, method)))
    return counts
