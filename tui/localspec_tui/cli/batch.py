"""`localspec run --batch`: answers the lines of a file, several at once."""

import asyncio
import collections
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rich.progress

import localspec
from localspec.api import internal
from localspec.options import LoadOptions, RequestOptions, declared
from localspec_tui.chat.message import Message
from localspec_tui.chat.passages import Passages
from localspec_tui.cli import replies
from localspec_tui.cli.batch_formats import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, BatchFormat
from localspec_tui.cli.batch_input import BatchInput, Row, digest, read_batch
from localspec_tui.cli.batch_lines import refuse_near_options
from localspec_tui.cli.fingerprint import fingerprint
from localspec_tui.cli.job import Job
from localspec_tui.cli.loads import open_for
from localspec_tui.cli.output import tell
from localspec_tui.cli.progress import bars
from localspec_tui.cli.results import Record, Results, results
from localspec_tui.cli.table_results import table_results

# Results come in the lines' order, so up to this many wait behind a long reply.
_AHEAD = 32


class Batch:
    """One run of a batch. The job's `system` and `options` are the defaults of every line.

    The `instruction` comes before each prompt, where the prompt cache can share it.
    `chosen` names the columns that make a prompt.
    """

    def __init__(self, job: Job, instruction: Message, chosen: Sequence[str]) -> None:
        if any(each.image for each in instruction.attachments):
            raise localspec.OptionError("Give a batch its pictures with --image.")
        if job.passages and not instruction.documents:
            raise localspec.OptionError("--passages needs files to search. Give them with --file.")
        self._job, self._instruction, self._chosen = job, instruction, chosen
        self._endings = collections.Counter[str]()
        self._has_options = False

    def run(self, path: Path, kind: BatchFormat | None, output: Path | None) -> int:
        """Gives the exit status."""
        job = self._job
        if output and output.suffix.lower() in WORKBOOK_SUFFIXES:
            raise localspec.OptionError("The results cannot be a workbook. End --output in .csv.")
        source = read_batch(path, kind, self._chosen, (lambda _: None) if job.quiet else tell)
        rows, self._has_options = source.rows, source.format == BatchFormat.JSONL
        with self._results(source, output) as sink:
            pending = [row for row in rows if row.number not in sink.answered]
            earlier = len(rows) - len(pending)
            if pending:
                hidden = job.quiet or (not output and sys.stdout.isatty())
                display = bars(rich.progress.MofNCompleteColumn(), quiet=hidden)
                task = display.add_task("Answering", total=len(rows), completed=earlier)

                def finish(record: Record) -> None:
                    sink.write(record)
                    self._endings["error" if "error" in record else record["finish_reason"]] += 1
                    if "error" in record:
                        tell(f"{source.label}, line {record['line']}: {record['error']}")
                    display.advance(task)

                with open_for(job) as model, display:
                    asyncio.run(self._answer_all(model, pending, finish))
        failed, cut = self._endings["error"], self._endings["length"]
        counts = {"of them earlier": earlier, "cut off by --max-tokens or the context": cut}
        more = "".join(f", {n} {what}" for what, n in (counts | {"failed": failed}).items() if n)
        if failed or cut or not job.quiet:
            tell(f"Answered {len(rows) - failed} of {len(rows)} lines{more}.")
        return int(failed > 0)

    def _results(
        self, source: BatchInput, output: Path | None
    ) -> contextlib.AbstractContextManager[Results]:
        job = self._job
        settings = [job.model, job.loading.get("lora"), job.system, job.options, job.raw]
        if (instruction := self._instruction.text()) or self._chosen:
            settings += [instruction, self._chosen, *(["passages"] if job.passages else [])]
        made_with = {
            "settings": digest(json.dumps(settings, sort_keys=True, default=str)),
            "files": fingerprint(job.model, job.loading, job.options.get("images", ()), job.quiet),
        }
        if output and output.suffix.lower() in TABLE_SUFFIXES:
            return table_results(output, made_with, source)
        return results(output, made_with, {row.number: row.key for row in source.rows})

    async def _answer_all(
        self, model: localspec.Model, rows: Sequence[Row], finish: Callable[[Record], None]
    ) -> None:
        parallel = self._job.loading.get("parallel", declared(LoadOptions)["parallel"].default)
        slots = asyncio.Semaphore(parallel)
        started = collections.deque[asyncio.Task[Record]]()
        for row in rows:
            started.append(asyncio.create_task(self._answer(model, row, slots)))
            if len(started) > _AHEAD:
                finish(await started.popleft())
        while started:
            finish(await started.popleft())

    async def _answer(self, model: localspec.Model, row: Row, slots: asyncio.Semaphore) -> Record:
        record: Record = {"line": row.number, "key": row.key}
        record |= {"id": row.columns["id"]} if "id" in row.columns else {}
        record |= {"columns": row.columns} if row.columns.keys() - {"id"} else {}
        if row.error:
            return record | {"error": row.error}
        try:
            async with slots:
                options = self._options_of(row)
                reply, notices = self._start(model, row.request, options)
                await reply.atext()
            fault = replies.fault(reply, options, model)
            return record | replies.as_dict(reply, notices) | ({"error": fault} if fault else {})
        except localspec.LocalspecError as error:
            return record | {"error": str(error)}

    def _options_of(self, row: Row) -> dict[str, Any]:
        if self._has_options:
            refuse_near_options(row.columns, self._job.model, ["id", "prompt", *self._chosen])
        known = declared(RequestOptions)
        options = self._job.options | {key: v for key, v in row.request.items() if key in known}
        # JSON's keys are always text.
        with contextlib.suppress(KeyError, AttributeError, ValueError):
            options["logit_bias"] = {int(t): bias for t, bias in options["logit_bias"].items()}
        return options

    def _start(
        self, model: localspec.Model, given: dict[str, Any], options: dict[str, Any]
    ) -> tuple[localspec.Reply, Sequence[str]]:
        """The reply, and the notices about its passages."""
        job, instruction, found = self._job, self._instruction, Passages()
        if ("prompt" in given) == ("messages" in given):
            raise localspec.OptionError(
                'Give the line either "prompt" or "messages", or name its key with --column.'
            )
        prompt = given["prompt" if "prompt" in given else "messages"]
        if job.raw and given.get("system"):
            raise localspec.OptionError('--raw takes no "system". Put it in the prompt.')
        if instruction.content or instruction.documents:
            if not isinstance(prompt, str):
                raise localspec.OptionError('An instruction needs a "prompt". Else use --system.')
            if job.passages:
                found = Passages.of(model, instruction.documents, [prompt])
            before = [found.text, instruction.content] if job.passages else [instruction.text()]
            prompt = ("" if job.raw else "\n\n").join([*filter(None, before), prompt])
        advice = replies.PASSAGES_ADVICE if instruction.documents and not job.passages else ""
        with internal.attached_files.advising(advice):
            system = given.get("system", job.system)
            return replies.start(model, prompt, system, job.raw, options), found.notices
