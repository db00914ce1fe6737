"""`localspec run --batch`: answers the lines of a JSONL file, several at once."""

import asyncio
import collections
import contextlib
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rich.progress

import localspec
from localspec.api.internal import jsonl
from localspec.options import LoadOptions, RequestOptions, declared
from localspec_tui.cli import replies
from localspec_tui.cli.batch_lines import read_batch, request_of, unused_keys
from localspec_tui.cli.fingerprint import fingerprint
from localspec_tui.cli.loads import load_showing_progress
from localspec_tui.cli.output import tell
from localspec_tui.cli.progress import bars
from localspec_tui.cli.results import Record, results

# Results come in the lines' order, so up to this many wait behind a long reply.
_AHEAD = 32


class Batch:
    """One run of a batch. `system` and `options` are the defaults of every line."""

    def __init__(
        self,
        model: str,
        loading: dict[str, Any],
        system: str | None,
        options: dict[str, Any],
        raw: bool,
    ) -> None:
        self._model, self._loading = model, loading
        self._system, self._options, self._raw = system, options, raw
        self._ignored: set[str] = set()
        self._endings = collections.Counter[str]()

    def run(self, source: Path, output: Path | None) -> int:
        """Gives the exit status."""
        lines = read_batch(source)
        settings = [self._model, self._loading.get("lora"), self._system, self._options, self._raw]
        made_with = {
            "settings": _digest(json.dumps(settings, sort_keys=True, default=str)),
            "files": fingerprint(self._model, self._loading, self._options.get("images", ())),
        }
        keys = {line.number: _digest(line.text) for line in lines}
        with results(output, made_with, keys) as sink:
            pending = [line for line in lines if line.number not in sink.answered]
            earlier = len(lines) - len(pending)
            if pending:
                display = bars(rich.progress.MofNCompleteColumn())
                display.disable |= not output and sys.stdout.isatty()
                task = display.add_task("Answering", total=len(lines), completed=earlier)

                def finish(record: Record) -> None:
                    sink.write(record)
                    self._endings["error" if "error" in record else record["finish_reason"]] += 1
                    if "error" in record:
                        tell(f"{source}, line {record['line']}: {record['error']}")
                    display.advance(task)

                with load_showing_progress(self._model, self._loading) as model, display:
                    asyncio.run(self._answer_all(model, pending, finish))
        failed, cut = self._endings["error"], self._endings["length"]
        counts = {"of them earlier": earlier, "cut off by --max-tokens or the context": cut}
        more = "".join(f", {n} {what}" for what, n in (counts | {"failed": failed}).items() if n)
        tell(f"Answered {len(lines) - failed} of {len(lines)} lines{more}.")
        return int(failed > 0)

    async def _answer_all(
        self, model: localspec.Model, lines: Sequence[jsonl.Line], finish: Callable[[Record], None]
    ) -> None:
        parallel = self._loading.get("parallel", declared(LoadOptions)["parallel"].default)
        slots = asyncio.Semaphore(parallel)
        started = collections.deque[asyncio.Task[Record]]()
        for line in lines:
            started.append(asyncio.create_task(self._answer(model, line, slots)))
            if len(started) > _AHEAD:
                finish(await started.popleft())
        while started:
            finish(await started.popleft())

    async def _answer(
        self, model: localspec.Model, line: jsonl.Line, slots: asyncio.Semaphore
    ) -> Record:
        record: Record = {"line": line.number, "key": _digest(line.text)}
        try:
            async with slots:
                request = request_of(line)
                record |= {"id": request["id"]} if "id" in request else {}
                given = {key: value for key, value in request.items() if value is not None}
                options = self._options_of(given)
                reply = self._start(model, given, options)
                await reply.atext()
            fault = replies.fault(reply, options, model)
            return record | replies.as_dict(reply) | ({"error": fault} if fault else {})
        except localspec.LocalspecError as error:
            return record | {"error": str(error)}

    def _options_of(self, given: dict[str, Any]) -> dict[str, Any]:
        for key in unused_keys(given, self._model):
            if key not in self._ignored:
                self._ignored.add(key)
                tell(f"The key {key!r:.60} is no option, and is ignored.")
        known = declared(RequestOptions)
        options = self._options | {key: value for key, value in given.items() if key in known}
        # JSON's keys are always text.
        with contextlib.suppress(KeyError, AttributeError, ValueError):
            options["logit_bias"] = {int(t): bias for t, bias in options["logit_bias"].items()}
        return options

    def _start(
        self, model: localspec.Model, given: dict[str, Any], options: dict[str, Any]
    ) -> localspec.Reply:
        if ("prompt" in given) == ("messages" in given):
            raise localspec.OptionError('Give the line either "prompt" or "messages".')
        prompt = given["prompt" if "prompt" in given else "messages"]
        if self._raw and given.get("system"):
            raise localspec.OptionError('--raw takes no "system". Put it in the prompt.')
        return replies.start(model, prompt, given.get("system", self._system), self._raw, options)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
