"""`localspec run`: one reply, fit for a pipeline."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import localspec
from localspec.options import RequestOptions, request_options
from localspec.text.files import fenced, read_stream, read_text
from localspec_tui import figures, hints
from localspec_tui.cli.output import print_json, tell
from localspec_tui.cli.parameters import (
    AsJson,
    Loading,
    ModelArgument,
    loads_a_model,
    usage_errors,
    with_flags,
)
from localspec_tui.safe import safe


@loads_a_model
@with_flags("options", RequestOptions)
def run(
    loading: Loading,
    options: dict[str, Any],
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(help="Follows any files and piped input.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="Add a text file.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, untemplated.")] = False,
    as_json: AsJson = False,
    stats: Annotated[bool | None, typer.Option(help="Figures. [default: on a terminal]")] = None,
) -> None:
    """Print one reply. Piped input and files may have 4 MB each."""
    for name, read in (("json_schema", _schema), ("grammar", _grammar), ("prediction", read_text)):
        if given := options.pop(name, None):
            options[name] = read(given)
    with usage_errors():
        request_options(options)
    if raw and system:
        raise typer.BadParameter("--raw has no template to put --system in. Leave one out.")
    text = _gather(prompt, file or [], raw)
    with localspec.load(model, **loading) as loaded:
        reply = loaded.complete(text, **options) if raw else loaded.chat(text, system, **options)
        try:
            _print_as_json(reply) if as_json else _stream(reply)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return
    if sys.stderr.isatty() if stats is None else stats:
        tell(figures.usage(reply.stats))


def _gather(prompt: str | None, files: list[Path], raw: bool) -> str:
    parts = [read_text(path) for path in files]
    if prompt and not raw:
        parts = [fenced(path.name, text) for path, text in zip(files, parts, strict=True)]
    if sys.stdin and not sys.stdin.isatty():
        parts.append(read_stream(sys.stdin.buffer, "The piped input"))
    parts.append(prompt or "")
    text = "".join(parts) if raw else "\n\n".join(p.strip("\n") for p in parts if p.strip())
    if not text:
        raise typer.BadParameter("There is no prompt. Give one, pipe one in, or use --file.")
    return text


def _schema(given: str) -> object:
    inline = given.lstrip().startswith("{")
    text = given if inline else read_text(Path(given))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        label = "The schema" if inline else given
        raise localspec.GrammarError(f"{label} is not valid JSON: {error}. Correct it.") from error


def _grammar(given: str) -> str:
    return given if "::=" in given else read_text(Path(given))


def _stream(reply: localspec.Reply) -> None:
    shown = safe if sys.stdout.isatty() else str
    watched = sys.stderr.isatty()
    try:
        for event in reply.events():
            match event:
                case localspec.Text(text):
                    print(shown(text), end="", flush=True)
                case localspec.Reasoning(text) if watched:
                    print(safe(text), end="", file=sys.stderr, flush=True)
                case localspec.Notice(message) if watched or hints.is_new(message):
                    tell(message)
    finally:
        if reply.partial_text and not reply.partial_text.endswith("\n"):
            print(flush=True)


def _print_as_json(reply: localspec.Reply) -> None:
    print_json(
        {
            "text": reply.text(),
            "reasoning": reply.reasoning,
            "finish_reason": reply.finish_reason,
            "notices": reply.notices,
            "stats": reply.stats.as_dict(),
        }
    )
