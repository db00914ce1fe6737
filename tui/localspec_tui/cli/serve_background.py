"""`serve --detach` and `serve --at-login`: run the same command again, without a terminal."""

import os
import sys
from collections.abc import Iterator

import typer

from localspec.server.background import log, login
from localspec.server.background.launch import Launch, detach
from localspec_registry import folders
from localspec_tui.cli.output import tell

_LEFT_OUT = ("detach", "at_login", "api_key", "log_file")
_MAY_BE_FILES = ("model", "draft", "lora", "projector")


def start(command: typer.Context, at_login: bool) -> None:
    launch = launch_of(command)
    for line in login.install(launch) if at_login else detach(launch):
        tell(line)
    tell(f"It runs in the background until `localspec stop`. Its log is {launch.log}")
    if at_login:
        tell(f"It starts at every login, through {login.manager().place}")
        tell("To undo that: localspec serve --no-at-login")


def remove_service() -> None:
    tell(
        "The server no longer starts at login." if login.remove() else "No server starts at login."
    )


def launch_of(command: typer.Context) -> Launch:
    path, key = log.path_for(command.params["port"]), command.params["api_key"]
    words = [sys.executable, "-P", "-m", "localspec_tui", "serve", f"--log-file={path}"]
    variables = {"LOCALSPEC_API_KEY": key or ""}
    if os.environ.get("LOCALSPEC_HOME"):
        variables["LOCALSPEC_HOME"] = str(folders.data())
    return Launch([*words, *_arguments(command)], variables, str(path))


def _arguments(command: typer.Context) -> Iterator[str]:
    """The words that parse to the same values, from any folder."""
    positional = []
    for parameter in command.command.params:
        name = parameter.name or ""
        given = command.params.get(name)
        if name in _LEFT_OUT or given is None or given == parameter.default:
            continue
        for value in given if parameter.multiple else [given]:
            if name in _MAY_BE_FILES and os.path.isfile(value):
                value = os.path.abspath(value)
            if parameter.param_type_name == "argument":
                positional += ["--", value]
            elif isinstance(value, bool):
                yield (parameter.opts if value else parameter.secondary_opts)[0]
            else:
                yield f"{parameter.opts[0]}={value}"
    yield from positional
