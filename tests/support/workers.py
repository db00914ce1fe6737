"""Real workers on loopback."""

import os

import pytest

from localspec.backend import devices

needs_rpc = pytest.mark.skipif(
    "RPC" not in devices.backends() and not os.environ.get("CI"),
    reason="this build of llama.cpp has no RPC",
)
