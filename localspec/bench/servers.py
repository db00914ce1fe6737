"""llama-server as a contender, on loopback, with the same files, threads and prompt tokens."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import httpx2
import psutil

from localspec.api.model import Model, engine_of
from localspec.bench.race import Timing
from localspec.errors import LoadError
from localspec.loading.load_plan import LoadPlan
from localspec.options import RequestOptions
from localspec.text.input.messages import messages_of
from localspec_registry.metadata import model_arch

# Its best setting for quantised models on a CPU.
NO_DRAFT = ("--spec-type", "none", "-fa", "off")
_START_SECONDS = 300


@dataclass
class LlamaServer:
    name: str
    model: Model
    options: RequestOptions
    client: httpx2.Client
    pid: int

    def run(self, prompt: str, max_tokens: int) -> Timing:
        """Timed by our clock from its stream, from the first token to the last, as ours are."""
        sampling = ("temperature", "top_k", "top_p", "min_p", "seed")
        body = {name: v for name, v in self.options.items() if name in sampling and v is not None}
        body |= {"n_predict": max_tokens, "cache_prompt": False, "stream": True}
        prompts = engine_of(self.model).prompts
        body["prompt"] = prompts.chat(messages_of(prompt, None), max_tokens).tokens
        began, arrivals = time.perf_counter(), []
        try:
            with self.client.stream("POST", "/completion", json=body) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith("data:"):
                        arrivals.append((time.perf_counter() - began, line))
            figures = json.loads(arrivals[-1][1].removeprefix("data:"))["timings"]
        except (httpx2.HTTPError, LookupError, ValueError) as error:
            raise LoadError(
                f"llama-server failed ({error}). Check its version and flags."
            ) from error
        first, last = arrivals[0][0], arrivals[-1][0]
        tokens, accepted = figures["predicted_n"], figures.get("draft_n_accepted", 0)
        return Timing(
            tokens=tokens,
            tokens_per_second=(tokens - 1) / (last - first) if last > first else 0.0,
            seconds=last,
            first_token_seconds=first,
            steps=tokens - accepted,
            drafted=figures.get("draft_n", 0),
            accepted=accepted,
            memory=psutil.Process(self.pid).memory_info().rss,
        )


@contextlib.contextmanager
def llama_server(
    program: Path, model: Model, options: RequestOptions, flags: Sequence[str]
) -> Iterator[LlamaServer]:
    """It gets our head or else our largest draft, unless `flags` name another `--spec-type`."""
    plan = engine_of(model).plan
    command = [program, "-m", plan.target.model.path, "-c", plan.target.settings.size]
    command += ["-t", plan.target.settings.threads, "-np", 1, "--cache-ram", 0]
    command += _drafting(plan, flags)
    with serving([*command, *flags]) as (client, pid):
        yield LlamaServer(" ".join(["llama-server", *flags]), model, options, client, pid)


def _drafting(plan: LoadPlan, flags: Sequence[str]) -> list[str | Path]:
    files = {}
    if plan.head:
        kind = model_arch.describe(plan.head.model.path).kind
        files["draft-mtp" if kind == "assistant" else f"draft-{kind}"] = plan.head.model.path
    if plan.drafts:
        files["draft-simple"] = plan.drafts[0].model.path
    named = [
        name
        for flag, names in pairwise(flags)
        if flag == "--spec-type"
        for name in names.split(",")
    ]
    for name, path in files.items():
        if name in named or not named:
            chosen: list[str | Path] = [] if named else ["--spec-type", name]
            return chosen if path == plan.target.model.path else [*chosen, "-md", path]
    return []


@contextlib.contextmanager
def serving(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> Iterator[tuple[httpx2.Client, int]]:
    """Runs a server that takes `--host` and `--port` on loopback. Gives a client and its pid."""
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
