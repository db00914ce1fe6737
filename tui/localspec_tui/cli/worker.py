"""`localspec worker`: serves this machine's devices over RPC."""

import getpass
import socket
import sys
from typing import Annotated

import typer

from localspec_tui.cli.output import say, tell
from localspec_tui.cli.parameters import Host, Threads, usage_errors


def worker(
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 50052,
    threads: Threads = None,
    show_key: Annotated[
        bool, typer.Option("--show-key", help="Only print the key of this machine's worker.")
    ] = False,
    add_key: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Only store that worker's key, from standard input."
        ),
    ] = None,
) -> None:
    """Lend this machine's devices to another's --rpc."""
    from localspec.api.internal import worker_keys

    if show_key and add_key is not None:
        raise typer.BadParameter("Give --show-key on the worker, and --add-key on its client.")
    if show_key:
        say(worker_keys.own_key())
    elif add_key is not None:
        with usage_errors():
            worker_keys.parse_endpoint(add_key)
        text = getpass.getpass("Paste the key: ") if sys.stdin.isatty() else sys.stdin.read(1024)
        tell(f"Stored the key of {add_key} in {worker_keys.add_key(add_key, text)}")
    else:
        _serve(host, port, threads)


def _serve(host: str, port: int, threads: int | None) -> None:
    from localspec.api.internal import hardware, rpc_server, worker_keys

    def ready(devices: list[str]) -> None:
        name = socket.gethostname() if host in ("0.0.0.0", "") else host
        # The key itself is not printed, as this may go to a log.
        tell(
            f"Lending {', '.join(devices)} at {host}:{port} to clients with the key in "
            f"{worker_keys.own_key_path()}\n"
            "To pass it on, run `localspec worker --show-key` here, and paste that into "
            f"`localspec worker --add-key {name}:{port}` on the client."
        )

    rpc_server.serve(host, port, threads or hardware.default_threads(), ready)
