import contextlib

import pytest

from tests.support.kernels import builds
from tests.support.kernels.driver import Driver

SETS = [
    pytest.param(name, marks=[pytest.mark.slow] * builds.is_emulated(name))
    for name in builds.ALL_SETS
]


@pytest.fixture(scope="session", params=SETS)
def driver(request):
    with contextlib.closing(Driver(builds.command_for(request.param))) as running:
        yield running
