"""`localspec worker`."""

from typing import Annotated

import typer

from localspec_tui.cli.output import tell
from localspec_tui.cli.parameters import Host, Threads


def worker(
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 50052,
    threads: Threads = None,
) -> None:
    """Lend this machine's devices to another's --rpc."""
    from localspec.backend import lending
    from localspec.loading import hardware
    from localspec.server.guard import is_loopback

    if not is_loopback(host):
        tell(
            "Warning: the protocol has no authentication or encryption. Anyone who can reach "
            f"{host}:{port} can use, and may take over, this machine. An SSH tunnel is safer."
        )
    names = ", ".join(device.name for device in lending.lent_devices())
    threads = threads or hardware.default_threads()
    lending.serve(host, port, threads, lambda: tell(f"Lending {names} at {host}:{port}"))
