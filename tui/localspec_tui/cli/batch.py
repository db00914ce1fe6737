"""`localspec run --batch`: answers the lines of a JSONL file, several at once."""

import asyncio
import collections
import contextlib
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rich.progress

import localspec
from localspec.options import LoadOptions, RequestOptions, declared
from localspec.text.files import read_text
from localspec_tui.cli import replies
from localspec_tui.cli.loads import load_showing_progress
from localspec_tui.cli.output import tell
from localspec_tui.cli.progress import bars
from localspec_tui.cli.results import Record, results

MAX_BYTES = 200_000_000
# Results come in the lines' order, so up to this many wait behind a long reply.
_AHEAD = 32
_OWN_KEYS = {"id", "prompt", "messages", "system"}


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    @property
    def key(self) -> str:
        return _digest(self.text)


class Batch:
    """`system` and `options` are the defaults of every line."""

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
        lines = _lines(source)
        settings = [self._model, self._loading.get("lora"), self._system, self._options, self._raw]
        with results(output, _digest(json.dumps(settings, sort_keys=True, default=str))) as sink:
            pending = [line for line in lines if not sink.claim(line.key)]
            earlier = len(lines) - len(pending)
            if pending:
                display = bars(rich.progress.MofNCompleteColumn())
                display.disable |= not output and sys.stdout.isatty()
                task = display.add_task("Answering", total=len(lines), completed=earlier)

                def finish(record: Record) -> None:
                    sink.write(record)
                    self._endings[record.get("finish_reason", "error")] += 1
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
        self, model: localspec.Model, lines: Sequence[Line], finish: Callable[[Record], None]
    ) -> None:
        parallel = self._loading.get("parallel", declared(LoadOptions)["parallel"].default)
        places = asyncio.Semaphore(parallel)
        started = collections.deque[asyncio.Task[Record]]()
        for line in lines:
            started.append(asyncio.create_task(self._answer(model, line, places)))
            if len(started) > _AHEAD:
                finish(await started.popleft())
        while started:
            finish(await started.popleft())

    async def _answer(
        self, model: localspec.Model, line: Line, places: asyncio.Semaphore
    ) -> Record:
        record: Record = {"line": line.number, "key": line.key}
        try:
            async with places:
                asked = _parsed(line.text)
                record |= {"id": asked["id"]} if "id" in asked else {}
                reply = self._ask(model, asked)
                await reply.atext()
            return record | replies.as_dict(reply)
        except localspec.LocalspecError as error:
            return record | {"error": str(error)}

    def _ask(self, model: localspec.Model, asked: dict[str, Any]) -> localspec.Reply:
        known = declared(RequestOptions)
        for key in sorted(asked.keys() - known.keys() - _OWN_KEYS - self._ignored):
            self._ignored.add(key)
            tell(f"The key {key!r:.60} is no option, and is ignored.")
        given = {key: value for key, value in asked.items() if value is not None}
        options = self._options | {key: value for key, value in given.items() if key in known}
        # JSON's keys are always text.
        with contextlib.suppress(KeyError, AttributeError, ValueError):
            options["logit_bias"] = {int(t): bias for t, bias in options["logit_bias"].items()}
        if ("prompt" in given) == ("messages" in given):
            raise localspec.OptionError('Give the line either "prompt" or "messages".')
        prompt = given["prompt" if "prompt" in given else "messages"]
        if self._raw:
            return model.complete(prompt, **options)
        return model.chat(prompt, given.get("system", self._system), **options)


def _lines(source: Path) -> list[Line]:
    text = read_text(source, tell, MAX_BYTES).split("\n")
    lines = [Line(number, each.strip()) for number, each in enumerate(text, 1) if each.strip()]
    if not any(line.text[0] + line.text[-1] in ("{}", '""') for line in lines) or (
        lines[0].text in "[{"
    ):
        raise localspec.OptionError(
            f'{source} is not JSONL. Write each request on one line, as in {{"prompt": "Hi"}}.'
        )
    return lines


def _parsed(text: str) -> dict[str, Any]:
    try:
        asked = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise localspec.OptionError(f"It is not valid JSON: {reason}. Correct it.") from error
    if not isinstance(asked, dict | str):
        raise localspec.OptionError('It must be an object, such as {"prompt": "Hi"}, or a string.')
    return asked if isinstance(asked, dict) else {"prompt": asked}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
