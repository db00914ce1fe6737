"""A server contender is a llama-server or a localspec server that runs on loopback."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx2
import psutil

from localspec.api.model import Model, engine_of
from localspec.bench.race import Timing
from localspec.errors import LoadError
from localspec.options import RequestOptions
from localspec.text.input.messages import messages_of
from localspec_registry.metadata import model_arch

# These flags are llama-server's best for quantised models on a CPU.
NO_DRAFT = ("--spec-type", "none", "-fa", "off")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_START_SECONDS = 300


@dataclass
class ServerContender:
    """A ServerContender streams replies from OpenAI's routes, and times them by our own clock.

    Every request has the `fields`. With `tokenize`, a prompt is sent as token ids, and otherwise
    as a chat message. `replies` keeps the text of the reply to each prompt.
    """

    name: str
    client: httpx2.Client
    pid: int
    fields: Mapping[str, object]
    tokenize: Callable[[str, int], list[int]] | None = None
    replies: dict[str, str] = field(default_factory=dict)

    def run(self, prompt: str, max_tokens: int) -> Timing:
        body = {"max_tokens": max_tokens, "stream": True, **self.fields}
        body["stream_options"] = {"include_usage": True}
        if self.tokenize:
            route, body["prompt"] = "/v1/completions", self.tokenize(prompt, max_tokens)
        else:
            route, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": prompt}]
        began, chunks = time.perf_counter(), []
        try:
            with self.client.stream("POST", route, json=body) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith("data: {"):
                        chunks.append((time.perf_counter() - began, json.loads(line[5:])))
            seconds, last = chunks[-1]
            tokens, (drafted, accepted) = last["usage"]["completion_tokens"], _draft_counts(last)
        except (httpx2.HTTPError, LookupError, ValueError) as error:
            raise LoadError(
                f"{self.name} failed ({error}). Check its version and flags."
            ) from error
        self.replies[prompt] = "".join(_text_of(chunk) for _, chunk in chunks)
        first = next((arrival for arrival, chunk in chunks if _text_of(chunk)), seconds)
        return Timing(
            tokens=tokens,
            tokens_per_second=(tokens - 1) / (seconds - first) if seconds > first else 0.0,
            seconds=seconds,
            first_token_seconds=first,
            steps=tokens - accepted,
            drafted=drafted,
            accepted=accepted,
            memory=psutil.Process(self.pid).memory_info().rss,
        )


def _text_of(chunk: Mapping[str, Any]) -> str:
    if not chunk.get("choices"):
        return ""
    choice = chunk["choices"][0]
    delta = choice.get("delta", {})
    return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""


def _draft_counts(last_chunk: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many draft tokens were verified, and how many of them were accepted."""
    if "draft_n" in (timings := last_chunk.get("timings", {})):
        return timings["draft_n"], timings["draft_n_accepted"]
    details = last_chunk["usage"].get("completion_tokens_details", {})
    accepted = details.get("accepted_prediction_tokens", 0)
    return accepted + details.get("rejected_prediction_tokens", 0), accepted


@contextlib.contextmanager
def llama_server(
    program: Path, model: Model, options: RequestOptions, flags: Sequence[str]
) -> Iterator[ServerContender]:
    """Runs llama-server with the model's files, context size, threads and prompt tokens."""
    engine = engine_of(model)
    target, head, drafts = engine.plan.target, engine.plan.head, engine.plan.drafts
    files = spec_types(head.model.path if head else None, drafts[0].model.path if drafts else None)
    command = llama_server_command(
        program, target.model.path, files, flags, target.settings.size, target.settings.threads
    )
    fields = {name: v for name, v in options.items() if name in _SAMPLING and v is not None}

    def tokenize(prompt: str, max_tokens: int) -> list[int]:
        return engine.prompts.chat(messages_of(prompt, None), max_tokens).tokens

    with serving(command) as (client, pid):
        name = " ".join(["llama-server", *flags])
        yield ServerContender(name, client, pid, fields | {"cache_prompt": False}, tokenize)


def spec_types(head: Path | None, draft: Path | None) -> dict[str, Path]:
    """Returns the file for each `--spec-type` that llama-server can use, with the head first."""
    files = {}
    if head:
        kind = model_arch.describe(head).kind
        files["draft-mtp" if kind == "assistant" else f"draft-{kind}"] = head
    if draft:
        files["draft-simple"] = draft
    return files


def llama_server_command(
    program: Path,
    target: Path,
    files: Mapping[str, Path],
    flags: Sequence[str],
    context: int,
    threads: int,
    parallel: int = 1,
) -> list[object]:
    """Returns a command that drafts with the first of the `files`, unless `flags` say otherwise."""
    command: list[object] = [program, "-m", target, "-c", context, "-t", threads]
    command += ["-np", parallel, "--cache-ram", 0]
    chosen = []
    for flag, value in pairwise(flags):
        if flag == "--spec-type":
            chosen += value.split(",")
    if files and not chosen:
        chosen = [next(iter(files))]
        command += ["--spec-type", *chosen]
    draft = next((path for name, path in files.items() if name in chosen), target)
    if draft != target and "-md" not in flags:
        command += ["-md", draft]
    return [*command, *flags]


@contextlib.contextmanager
def serving(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> Iterator[tuple[httpx2.Client, int]]:
    """Runs a server that takes `--host` and `--port` on loopback. Yields a client and its pid."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    program, *arguments = map(str, [*command, "--host", "127.0.0.1", "--port", port])
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))
        try:
            process = subprocess.Popen(
                [program, *arguments], stdout=log, stderr=log, env=environment
            )
        except OSError as error:
            raise LoadError(f"Cannot start {program}: {error.strerror}. Check the path.") from error
        stack.enter_context(process)
        stack.callback(process.kill)
        client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        stack.enter_context(client)
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(client):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise LoadError(f"{program} did not start. Check its flags: {log.read()[-400:]}")
            time.sleep(0.2)
        yield client, process.pid


def _is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health", timeout=2).status_code == 200
    except httpx2.HTTPError:
        return False
