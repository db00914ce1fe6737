"""localspec and llama-server as processes that one client times in the same way."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from localspec.bench.race import Timing
from localspec.bench.servers import serving
from localspec.loading import hardware

PEER = "llama-server"


@dataclass
class Server:
    name: str
    client: httpx2.Client
    pid: int
    fields: dict
    said: dict[str, str] = field(default_factory=dict)

    def run(self, prompt: str, max_tokens: int) -> Timing:
        body = {"model": "any", "messages": [{"role": "user", "content": prompt}]}
        body |= {"max_tokens": max_tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | self.fields
        began, arrivals, pieces, ending = time.perf_counter(), [], [], {}
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
                for choice in chunk.get("choices", ()):
                    if piece := choice["delta"].get("content"):
                        arrivals.append(time.perf_counter() - began)
                        pieces.append(piece)
                ending = chunk if chunk.get("usage") else ending
        seconds, tokens = time.perf_counter() - began, ending["usage"]["completion_tokens"]
        self.said[prompt] = "".join(pieces)
        speed, (drafted, accepted) = (tokens - 1) / (seconds - arrivals[0]), _guesses(ending)
        return Timing(tokens, speed, seconds, arrivals[0], tokens - accepted, drafted, accepted, 0)


def _guesses(ending: dict) -> tuple[int, int]:
    """How many were verified, and how many accepted."""
    if "draft_n" in ending.get("timings", ()):
        return ending["timings"]["draft_n"], ending["timings"]["draft_n_accepted"]
    details = ending["usage"].get("completion_tokens_details", {})
    accepted = details.get("accepted_prediction_tokens", 0)
    return accepted + details.get("rejected_prediction_tokens", 0), accepted


def our_command(target: Path, draft: Path | str) -> list[object]:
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
