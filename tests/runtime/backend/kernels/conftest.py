import contextlib

import pytest

from tests.support.kernels import builds
from tests.support.kernels.driver import Driver

ISAS = [
    pytest.param(name, marks=[pytest.mark.slow] * builds.is_emulated(name))
    for name in builds.tested_isas()
]


@pytest.fixture(scope="session", params=ISAS)
def driver(request):
    with contextlib.closing(Driver(builds.command_for(request.param), builds.THREADS)) as running:
        yield running


@pytest.fixture(scope="session")
def teams(driver):
    """Drivers of the same instruction set with 1, 2, 16 and 70 threads."""
    with contextlib.ExitStack() as stack:
        drivers = (Driver(driver.command, threads) for threads in (1, 2, 16, 70))
        yield [stack.enter_context(contextlib.closing(each)) for each in drivers]
