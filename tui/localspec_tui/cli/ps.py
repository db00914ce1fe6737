"""`localspec ps`: the models that running servers have in memory."""

import time
from datetime import datetime
from typing import Annotated, Any

import typer

import localspec
from localspec_tui.cli.output import print_json, print_table, tell
from localspec_tui.cli.parameters import AsJson


def ps(
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALSPEC_API_KEY", help="If the server has one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the models that `serve` has loaded."""
    from localspec.api.internal import instances
    from localspec_registry.progress import size_text

    servers = instances.running()
    urls = [server.url for server in servers if server.ready]
    for server in servers:
        if not server.ready:
            tell(f"The server at {server.url} is still starting.")
    models: list[dict[str, Any]] = [
        model | {"server": url} for url in urls for model in _loaded(url, api_key)
    ]
    if as_json:
        print_json(models)
    elif models:
        rows = [
            (
                m["name"],
                size_text(m["size"]),
                m["device"],
                m["context_length"],
                m["requests"],
                _until(m),
                m["server"],
            )
            for m in models
        ]
        print_table(["Model", "Memory", "Device", "Context", "Requests", "Stays", "Server"], rows)
    elif urls:
        tell("No model is loaded.")
    elif not servers:
        tell("No server is running. Start one: localspec serve --detach")


def _loaded(url: str, api_key: str | None) -> list[dict[str, Any]]:
    import httpx2

    headers = {b"x-api-key": api_key.encode()} if api_key else {}
    try:
        response = httpx2.get(f"{url}/api/ps", headers=headers, timeout=10, trust_env=False)
        if response.status_code == 401:
            raise localspec.OptionError(
                f"The server at {url} wants its key. Give --api-key, or set LOCALSPEC_API_KEY."
            )
        return list(response.raise_for_status().json()["models"])
    except (httpx2.HTTPError, ValueError, LookupError) as error:
        raise localspec.LocalspecError(
            f"The server at {url} does not answer ({error}). Its log may say why."
        ) from error


def _until(model: dict[str, Any]) -> str:
    if model["keep_alive"] is None:
        return "for ever"
    seconds = max(0, datetime.fromisoformat(model["expires_at"]).timestamp() - time.time())
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
