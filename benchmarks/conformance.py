"""Runs llama.cpp's own server tests against localspec, from the folder where they lie.

Their servers and downloads are replaced by ours with installed models, and they can connect to
nothing else. Tests that expect the words of llama.cpp's test models fail for that alone.
"""

import argparse
import contextlib
import socket
import sys
import tempfile
import types
from pathlib import Path

import pytest

import localspec
from localspec.api.memory_usage import residence_of
from localspec.server.names import Named, Names, Preset
from localspec.server.pool import Pool
from tests.support import tiny
from tests.support.serving import serving

# The other files are about routes and flags that localspec does not have.
FILES = ["basic", "chat_completion", "compat_anthropic", "compat_oai_responses", "completion"]
FILES += ["embedding", "infill", "security", "tokenize", "tool_call"]
# These fetch a picture, reach for other addresses, or try llama-server's proxy and shell.
LEFT_OUT = ["vision", "local_media", "same_origin", "hosts", "address", "cors_proxy", "test_tools_"]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]


class StandIn:
    """A pytest plugin."""

    def __init__(self, writer: str, pooling_runner: str, coder: Path) -> None:
        self._writer, self._pooling_runner, self._coder = writer, pooling_runner, coder
        self._models: dict[tuple, localspec.Model] = {}
        self._ports: set[int] = set()

    def pytest_collection_modifyitems(self, config, items) -> None:
        left = [item for item in items if any(word in item.originalname for word in LEFT_OUT)]
        config.hook.pytest_deselected(items=left)
        items[:] = [item for item in items if item not in left]

    @pytest.fixture(autouse=True)
    def servers(self, monkeypatch):
        look_up, connect = socket.getaddrinfo, socket.socket.connect

        def require_ours(host, port, *_):
            assert (host, int(port) in self._ports) == ("127.0.0.1", True), "not our server"

        def start(process, timeout_seconds=0):
            origins = [o.strip() for o in (process.cors_origins or "").split(",") if "://" in o]
            running = serving(self._pool(process), process.api_key, origins=origins)
            process.server_host = "127.0.0.1"
            process.server_port = stack.enter_context(running).base_url.port
            self._ports = {process.server_port}

        monkeypatch.setattr("utils.ServerProcess.start", start)
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda *a, **k: require_ours(*a) or look_up(*a, **k)
        )
        monkeypatch.setattr(
            socket.socket, "connect", lambda s, a: require_ours(*a) or connect(s, a)
        )
        with contextlib.ExitStack() as stack:
            yield
        self._ports = set()

    def _pool(self, process) -> Pool:
        """llama-server shares its context out among its slots, and ours is whole for each."""
        repo, slots = process.model_hf_repo or "", process.n_slots or 4
        name = (
            self._pooling_runner
            if "bert" in repo
            else self._coder
            if "infill" in repo
            else self._writer
        )
        key = name, min((process.n_ctx or 4096) // (process.n_slots or 1), 4096), min(slots, 16)
        if key not in self._models:
            while len(self._models) > 5:
                self._models.pop(next(iter(self._models))).close()
            self._models[key] = localspec.load(name, None, context=key[1], parallel=key[2])
        model, limit = self._models[key], process.n_predict or -1
        options = {"seed": process.seed, "temperature": process.temperature}
        options["max_tokens"] = limit if limit > 0 else None
        alias = (process.model_alias or model.name).split(",")[0]
        pool = Pool.of(model)
        pool.names = Names(only=Named(alias, residence_of(model).file, Preset(options=options)))
        return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path, help="llama.cpp's tools/server/tests")
    parser.add_argument("--model", default="smollm2:135m-q8_0")
    parser.add_argument("--embedder", required=True, help="an embedding model")
    arguments, for_pytest = parser.parse_known_args()
    folder = arguments.tests.resolve()
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    sys.modules["wget"] = types.ModuleType("wget")
    with tempfile.TemporaryDirectory() as scratch:
        tokens = tiny.vocabulary((spelling, 3) for spelling in FIM)
        coder = tiny.random_model(Path(scratch, "coder.gguf"), tokens=tokens, context=4096)
        files = [str(folder / f"unit/test_{name}.py") for name in FILES]
        flags = ["--noconftest", "-p", "no:cacheprovider", "-m", "not slow and not heavy", "-q"]
        plugin = StandIn(arguments.model, arguments.pooling_runner, coder)
        sys.exit(pytest.main([*flags, *for_pytest, *files], [plugin]))


if __name__ == "__main__":
    main()
