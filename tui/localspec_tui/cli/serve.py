"""`localspec serve` and `localspec worker`: the two commands that listen."""

from typing import Annotated

import typer

import localspec
from localspec_tui.cli.output import tell
from localspec_tui.cli.parameters import Host, Loading, ModelArgument, Threads, loads_a_model


@loads_a_model
def serve(
    loading: Loading,
    model: ModelArgument,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALSPEC_API_KEY", help="Needed beyond loopback.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = 32,
) -> None:
    """Serve a model through OpenAI's API."""
    from localspec.api.model import engine_of
    from localspec.server.app import listen, make_server

    with listen(host, port, api_key) as listener, localspec.load(model, **loading) as loaded:
        for notice in engine_of(loaded).notices:
            tell(notice)
        address = f"[{host}]" if ":" in host else host
        tell(f"Serving {loaded.name} at http://{address}:{listener.getsockname()[1]}/v1")
        make_server(loaded, host, api_key, queue).run([listener])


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
