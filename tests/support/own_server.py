"""The user's own server, as `connect`, the chat and `run` find it."""

import contextlib
import math

from localspec.api.remote import instances
from localspec.server.names import ModelNames
from localspec.server.pool import ModelPool
from localspec.server.private_listener import PrivateListener
from tests.support.planning import EXACT
from tests.support.processes import started, wait_until
from tests.support.serving import serving


@contextlib.contextmanager
def own_server(pool=None, key=None, keep_alive=math.inf, **keywords):
    """It runs in a thread. Gives its pool, and a client of its HTTP port."""
    pool = pool or ModelPool(ModelNames(), EXACT | {"draft": None} | keywords, keep_alive)
    with (
        contextlib.closing(pool),
        contextlib.closing(PrivateListener()) as private,
        serving(pool, key, private=private) as http,
        contextlib.closing(instances.Announcement(str(http.base_url))) as announced,
    ):
        announced.update(
            ready=True, port=private.port, only=pool.names.only and pool.names.only.name
        )
        yield pool, http


@contextlib.contextmanager
def server_process(*arguments):
    """The real command. It may still be loading its model."""
    with started("serve", *arguments, "--port", 0, "--threads", 1) as process:
        wait_until(instances.running)
        yield process
