"""`localspec run`: one reply, fit for a pipeline, or a file of them."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import localspec
from localspec.api import internal
from localspec.options import RequestOptions, request_options
from localspec.settings.reader import read_defaults
from localspec.settings.values import Preset
from localspec_registry import library
from localspec_registry.errors import ModelNotFoundError
from localspec_registry.library import catalog
from localspec_tui.cli import replies
from localspec_tui.cli.loads import load_showing_progress, required, with_settings
from localspec_tui.cli.output import print_json, tell
from localspec_tui.cli.parameters import (
    AsJson,
    LoadKeywords,
    OptionalModel,
    loads_a_model,
    usage_errors,
    with_flags,
)


@loads_a_model
@with_flags("options", RequestOptions)
def run(
    loading: LoadKeywords,
    options: dict[str, Any],
    model: OptionalModel = None,
    prompt: Annotated[str | None, typer.Argument(help="Follows any files and piped input.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="Add a text file.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Add a picture.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    preset: Annotated[str | None, typer.Option(help="A preset of settings.toml.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, untemplated.")] = False,
    tools: Annotated[str | None, typer.Option(help="A file of tools' schemas, or JSON.")] = None,
    tool_choice: Annotated[str | None, typer.Option(help="auto, none, required or a name.")] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help="A file of the template's variables, or JSON.")
    ] = None,
    logprobs: Annotated[int | None, typer.Option(help="Alternatives a token, in JSON.")] = None,
    batch: Annotated[Path | None, typer.Option(help="Answer each line of a JSONL file.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The batch's results; resumes them.")
    ] = None,
    as_json: AsJson = False,
    stats: Annotated[bool | None, typer.Option(help="Figures. [default: on a terminal]")] = None,
) -> None:
    """Print one reply, or answer a file of prompts. Piped input and files may have 4 MB each."""
    settings = read_defaults(notify=tell)
    with usage_errors():
        chosen = Preset() if preset is None else settings.preset(preset)
    if chosen.model and prompt is None and not batch:
        model, prompt = None, model
    required(model or chosen.model or settings.model)
    for wrong, advice in (
        (raw and chat_template_kwargs, "--raw uses no template, and so none of its variables."),
        (raw and (system or image or tools), "--raw takes no --system, --image or --tools."),
        (batch and (prompt or file), "--batch takes its prompts from its file. Give no other."),
        (output and not batch, "--output is for --batch. Redirect a single reply with >."),
        (logprobs is not None and not (as_json or batch), "--logprobs needs --json."),
    ):
        if wrong:
            raise typer.BadParameter(advice)
    more = {
        "images": image or None,
        "tools": tools,
        "tool_choice": tool_choice,
        "chat_template_kwargs": chat_template_kwargs,
        "logprobs": logprobs,
    }
    options = chosen.options | options | {k: v for k, v in more.items() if v is not None}
    for name, read in _READERS.items():
        if given := options.pop(name, None):
            options[name] = read(given)
    with usage_errors():
        request_options(options)
    system = (chosen.system if system is None and not raw else system) or None
    inputs = [] if batch else [internal.files.read_text(path, tell) for path in file or ()]
    if not (batch or sys.stdin.isatty()):
        inputs.append(internal.files.read_stream(sys.stdin.buffer, "The piped input", tell))
    alone = model and prompt is None and not batch
    if settings.model and model and alone and not _is_model(model, any(inputs)):
        model, prompt = None, model
    model, loading = with_settings(model, loading, chosen, settings)
    if batch:
        from localspec_tui.cli.batch import Batch

        raise typer.Exit(Batch(required(model), loading, system, options, raw).run(batch, output))

    text = _joined(prompt, file or [], inputs, raw)
    with load_showing_progress(required(model), loading) as loaded:
        load_notices = internal.model_details.details_of(loaded).notices
        reply = replies.start(loaded, text, system, raw, options)
        if as_json:
            print_json(replies.as_dict(reply))
        else:
            replies.stream(reply, load_notices)
        if fault := replies.fault(reply, options, loaded):
            tell(f"localspec: {fault}")
        elif reply.finish_reason == "length":
            tell(replies.cut_short(reply, options, loaded))
    if sys.stderr.isatty() if stats is None else stats:
        tell(replies.usage(reply))
    raise typer.Exit(1 if fault else 0)


def _is_model(argument: str, has_input: bool) -> bool:
    """Whether a lone argument names the model, where it could be the prompt for the default one.

    Beside other input a single word does, so that a mistyped name is an error and not a prompt.
    """
    try:
        library.resolve(argument)
    except ModelNotFoundError as error:
        if catalog.find(argument) or argument.lower().endswith(".gguf"):
            raise
        if has_input and re.fullmatch(r"[!-~]+", argument):
            advice = "If that word is the prompt, name a model before it."
            raise ModelNotFoundError(f"{error} {advice}") from error
        return False
    return True


def _joined(prompt: str | None, files: list[Path], inputs: list[str], raw: bool) -> str:
    """`inputs` has the text of each file, and then any that was piped."""
    parts = [*inputs, prompt or ""]
    if prompt and not raw:
        parts[: len(files)] = map(internal.files.fenced, (path.name for path in files), inputs)
    text = "".join(parts) if raw else "\n\n".join(p.strip("\n") for p in parts if p.strip())
    if not text:
        raise typer.BadParameter("There is no prompt. Give one, pipe one in, or use --file.")
    return text


def _json(given: str, what: str) -> object:
    inline = given.lstrip().startswith(("{", "["))
    text = given if inline else internal.files.read_text(Path(given), tell)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        label = what if inline else given
        raise localspec.LocalspecError(
            f"{label} is not valid JSON: {error}. Correct it."
        ) from error


_READERS: dict[str, Any] = {
    "json_schema": lambda given: _json(given, "The schema"),
    "tools": lambda given: _json(given, "The list of tools"),
    "chat_template_kwargs": lambda given: _json(given, "--chat-template-kwargs"),
    "grammar": lambda given: (
        given if "::=" in given else internal.files.read_text(Path(given), tell)
    ),
    "prediction": lambda given: internal.files.read_text(given, tell),
}
