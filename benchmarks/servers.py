"""localspec and llama-server as processes that one client times in the same way."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2

from localspec.bench.peer import serving
from localspec.bench.series import Timing
from localspec.loading import hardware

PEER = "llama-server"


@dataclass
class Server:
    name: str
    client: httpx2.Client
    pid: int
    fields: dict

    def run(self, prompt: str, max_tokens: int) -> Timing:
        body = {"model": "any", "messages": [{"role": "user", "content": prompt}]}
        body |= {"max_tokens": max_tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | self.fields
        began, arrivals, tokens = time.perf_counter(), [], 0
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
                if any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                    arrivals.append(time.perf_counter() - began)
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        seconds = time.perf_counter() - began
        speed = (tokens - 1) / (seconds - arrivals[0])
        return Timing(tokens, speed, seconds, arrivals[0], tokens, 0, 0, 0)


def our_command(target: Path, draft: Path) -> list[object]:
    return [sys.executable, "-m", "localspec_tui", "serve", target, "--draft", draft]


def peer_command(program: str, target: Path, draft: Path, flags: str, slots: int) -> list[object]:
    command = [program, "-m", target, "-c", 4096, "-np", slots]
    command += ["-t", hardware.default_threads(), "--cache-ram", 0]
    command += ["-md", draft] if "draft-simple" in flags and "-md" not in flags else []
    return command + shlex.split(flags)


@contextlib.contextmanager
def started(name: str, command: list[object], **fields: object) -> Iterator[Server]:
    """It has a cache of its own, and gets `fields` with each request."""
    with (
        tempfile.TemporaryDirectory() as home,
        serving(command, os.environ | {"LOCALSPEC_HOME": home}) as (client, pid),
    ):
        yield Server(name, client, pid, fields)
