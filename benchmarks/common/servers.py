"""This module starts localspec's server and llama-server on the same models."""

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from localspec.bench.servers import ServerContender, llama_server_command, serving, spec_types
from localspec.loading import hardware
from localspec_registry import library, pairing

LLAMA_SERVER = "llama-server"


@dataclass(frozen=True)
class ServerSpec:
    """A ServerSpec is a server's command, its environment, and the fields of its requests."""

    name: str
    command: list[object]
    fields: Mapping[str, object] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServedModels:
    """ServedModels are the files and the sizes that all the servers of a benchmark get.

    Without a `context`, localspec chooses its own, and llama-server gets 4,096 tokens.
    """

    target: Path
    draft: Path | None
    context: int | None = None
    parallel: int = 1

    def localspec(self, name: str, flags: str = "", program: Path | None = None) -> ServerSpec:
        """Describes this checkout's server, or the server of another checkout's `program`."""
        command: list[object] = [program] if program else [sys.executable, "-m", "localspec_tui"]
        command += ["serve", self.target]
        if "--draft" not in shlex.split(flags):
            command += ["--draft", self.draft or "auto"]
        if self.context:
            command += ["--context", self.context]
        # Our PYTHONPATH could make the other program import this checkout.
        variables = {"PYTHONPATH": ""} if program else {}
        return ServerSpec(name, [*command, *shlex.split(flags)], variables=variables)

    def llama_server(self, program: Path, flags: str) -> ServerSpec:
        sizes = self.context or 4096, hardware.default_threads(), self.parallel
        files, words = self.spec_types(), shlex.split(flags)
        command = llama_server_command(program, self.target, files, words, *sizes)
        return ServerSpec(f"{LLAMA_SERVER} {flags}".strip(), command)

    def spec_types(self) -> dict[str, Path]:
        if not self.draft:
            has_head = pairing.built_in(library.resolve(str(self.target)))
            return spec_types(self.target if has_head else None, None)
        if pairing.is_head(library.resolve(str(self.draft))):
            return spec_types(self.draft, None)
        return spec_types(None, self.draft)


def installed_pair(target: str, draft: str | None) -> tuple[Path, Path | None]:
    return library.resolve(target).path, library.resolve(draft).path if draft else None


@contextlib.contextmanager
def running(specs: Iterable[ServerSpec]) -> Iterator[list[ServerContender]]:
    """Runs the servers, each with an empty state folder. Their replies are greedy by default."""
    with contextlib.ExitStack() as stack:
        servers = []
        for spec in specs:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            environment = {**os.environ, **spec.variables, "LOCALSPEC_HOME": home}
            client, pid = stack.enter_context(serving(spec.command, environment))
            fields = {"model": "any", "temperature": 0, **spec.fields}
            servers.append(ServerContender(spec.name, client, pid, fields))
        yield servers
