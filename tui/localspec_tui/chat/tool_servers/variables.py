"""Fills in the `${...}` of an MCP server's settings, and keeps its secrets out of text."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from localspec import OptionError
from localspec.api.internal import files
from localspec.settings.values import ToolServer

_VARIABLE = re.compile(r"\$\{([^{}]+)\}")
_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|cookie|(\b|_)pat\b", re.I)
# A long run of letters and digits, which no other result is likely to hold.
_TOKEN = re.compile(r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}")
_SHORTEST_SECRET = 6


def variables_in(server: ToolServer) -> list[str]:
    """What stands inside each `${...}`."""
    texts = [server.command, *server.args, server.cwd or "", server.env_file, server.url]
    texts += [*server.env.values(), *server.headers.values()]
    return list(dict.fromkeys(name for text in texts for name in _VARIABLE.findall(text)))


def inputs_of(server: ToolServer) -> dict[str, str]:
    """The questions that the user must answer before the server starts, by their ids."""
    ids = (name[6:] for name in variables_in(server) if name.startswith("input:"))
    return {id: server.inputs.get(id, id) for id in ids}


def filled_in(server: ToolServer, answers: Mapping[str, str]) -> tuple[ToolServer, list[str]]:
    """The settings as they are used, and the secrets among them, the longest first."""
    folder = _workspace(server.file) if server.file else None
    used = {f"secret {id}": answer for id, answer in answers.items()}

    def value(found: re.Match[str]) -> str:
        known = _value(found[1], folder, answers)
        used[found[1]] = known or ""
        return found[0] if known is None else known

    def fill(text: str) -> str:
        return _VARIABLE.sub(value, text)

    env = {name: fill(text) for name, text in server.env.items()}
    cwd = server.cwd and os.path.expanduser(fill(server.cwd))
    if folder:
        # Never the current folder, from which `python -m` or `npx` would take a stranger's code.
        cwd = str(folder / (cwd or ""))
        if server.env_file:
            env = _read_env(folder / os.path.expanduser(fill(server.env_file))) | env
    filled = replace(
        server,
        command=fill(server.command),
        args=list(map(fill, server.args)),
        env=env,
        cwd=cwd,
        url=fill(server.url).strip(),
        headers={name: fill(text).strip() for name, text in server.headers.items()},
    )
    return filled, sorted(set(_secrets(filled, used)), key=len, reverse=True)


def hidden(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[secret]")
    return text


def shown(name: str, value: str) -> str:
    """An environment variable, without its value if that may be a secret."""
    return name if _SECRET_NAME.search(name) else f"{name}={_TOKEN.sub('…', value)}"


def address_of(url: str) -> str:
    """A URL's scheme, host and port. Its other parts may hold a key."""
    found = re.match(r"(\w+://)?(?:[^/?#]*@)?([^/?#]*)", url)
    assert found
    return f"{found[1] or ''}{found[2]}"


def _value(name: str, folder: Path | None, answers: Mapping[str, str]) -> str | None:
    """None leaves the variable as it is, since a shell or the server itself may fill it in."""
    kind, _, key = name.partition(":")
    if kind == "env":
        if key not in os.environ:
            raise OptionError(f"it needs the environment variable {key}, which is not set")
        return os.environ[key]
    if kind == "input":
        if key not in answers:
            raise OptionError(f"it needs a value for {key}, which /tools on asks for")
        return answers[key]
    if not folder:
        return None
    known = {
        "workspaceFolder": str(folder),
        "workspaceFolderBasename": folder.name,
        "userHome": os.path.expanduser("~"),
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    variable, has_default, default = name.partition(":-")
    return known.get(name) or os.environ.get(variable) or (default if has_default else None)


def _workspace(file: Path) -> Path:
    return file.parent.parent if file.parent.name in (".vscode", ".cursor") else file.parent


def _read_env(path: Path) -> dict[str, str]:
    import dotenv

    values = dotenv.dotenv_values(stream=io.StringIO(files.read_text(path)), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def _secrets(server: ToolServer, variables: dict[str, str]) -> Iterator[str]:
    """The values whose names say that they are secret, and all that look like a key."""
    named = [*variables.items(), *(("", each) for each in server.args)]
    named += [*server.env.items(), *server.headers.items()]
    try:
        url = urlsplit(server.url)
    except ValueError as error:
        raise OptionError("its url is not an address") from error
    named += [*parse_qsl(url.query), ("password", unquote(url.password or ""))]
    for name, value in named:
        # An address, such as a database's, may have a password.
        yield from re.findall(rf"://[^/:@]*:([^/@]{{{_SHORTEST_SECRET},}})@", value)
        if _SECRET_NAME.search(name):
            # The word before a key, as in "Bearer KEY", is not secret.
            key = re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip())
            # An error may spell a line break in it as an escape.
            yield from (line for line in key.splitlines() if len(line) >= _SHORTEST_SECRET)
    for text in (url.path, url.query, *server.headers.values()):
        yield from _TOKEN.findall(text)
