"""What tests use from the machine's set-up: its build cache, and tools that may be missing."""

import os
from unittest import mock

import pytest

from scripts import source

# Read now, as each test is given a home of its own.
CACHE = source.cache_folder()


def real_cache():
    """Within this, builds use the machine's cache and not that of the test's own home."""
    return mock.patch.dict(os.environ, XDG_CACHE_HOME=str(CACHE.parent))


def need(found, message):
    """Without the tool it skips the test, except in CI."""
    if not found:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(message)
