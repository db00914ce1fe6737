"""Real models are pulled once, and kept in the user's cache."""

import contextlib
import os

import platformdirs
import pytest

import localspec

REAL_HOME = platformdirs.user_cache_path("localspec-tests", appauthor=False)


@contextlib.contextmanager
def downloading(name):
    """Offline it skips the test, except in CI."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(REAL_HOME))
        try:
            yield
        except localspec.DownloadError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded: {error}")
