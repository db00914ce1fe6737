import contextlib

import pytest

from tests.support.kernels import builds
from tests.support.kernels.driver import Driver


@pytest.fixture(scope="session", params=builds.ALL_SETS)
def driver(request):
    with contextlib.closing(Driver(builds.command_for(request.param))) as running:
        yield running
