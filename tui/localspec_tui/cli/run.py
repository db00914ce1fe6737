"""`localspec run`: one reply, fit for a pipeline, or a file of them."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from localspec.options import RequestOptions, request_options
from localspec.settings.reader import read_defaults
from localspec.settings.values import ChatSettings, Preset
from localspec_tui.chat.chat import Chat
from localspec_tui.cli import first_word, saved_chats
from localspec_tui.cli.batch_formats import BatchFormat
from localspec_tui.cli.job import Job
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.one_reply import print_reply
from localspec_tui.cli.option_files import with_files_read
from localspec_tui.cli.output import tell
from localspec_tui.cli.parameters import (
    AsJson,
    LoadKeywords,
    ModelFlag,
    OptionalModel,
    loads_a_model,
    usage_errors,
    with_flags,
)
from localspec_tui.cli.question import attach, piped_input, question
from localspec_tui.starting_model import starting_model


def _chat_flag(*names: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Chat options", **more)


def _batch_flag(*names: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Batch options", **more)


@loads_a_model
@with_flags("options", RequestOptions)
def run(
    loading: LoadKeywords,
    options: dict[str, Any],
    model: OptionalModel = None,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="Words that follow any files and piped input. @PATH adds a file."),
    ] = None,
    named: ModelFlag = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="Add a file or a folder.")
    ] = None,
    passages: Annotated[
        bool, typer.Option("--passages", help="Give only the parts of files that fit the question.")
    ] = False,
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
    as_json: AsJson = False,
    stats: Annotated[bool | None, typer.Option(help="Figures. [default: on a terminal]")] = None,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Only warnings and errors go to stderr.")
    ] = False,
    save: Annotated[
        bool | None, _chat_flag(help="Keep this in the history. [default: only when continuing]")
    ] = None,
    resume: Annotated[
        bool, _chat_flag("--continue", "-c", help="Continue the latest chat, or its cut reply.")
    ] = False,
    chat_id: Annotated[
        int | None, _chat_flag("--chat", min=1, metavar="ID", help="Continue this saved chat.")
    ] = None,
    batch: Annotated[
        Path | None, _batch_flag(help="Answer each line of a JSONL, CSV or text file; - is stdin.")
    ] = None,
    batch_format: Annotated[
        BatchFormat | None, _batch_flag(help="[default: by the file's name and content]")
    ] = None,
    column: Annotated[
        list[str] | None, _batch_flag(help="A column or key to ask about. [default: prompt]")
    ] = None,
    output: Annotated[
        Path | None, _batch_flag("--output", "-o", help="The results, JSONL or CSV; resumes them.")
    ] = None,
) -> None:
    """Print one reply, or answer a file of prompts. Without a model, uses the chat's.

    Nothing is kept in the chat's history unless you give --save, --continue or --chat.
    """
    settings = read_defaults(notify=tell)
    words = [] if model is None else [model, *(prompt or ())]
    is_named = bool(named)
    if model and not (named or preset) and first_word.is_preset(model, settings.presets):
        preset, is_named = words.pop(0), True
        if not quiet:
            tell(f"Using the preset {preset}.")
    with usage_errors():
        chosen = Preset() if preset is None else settings.preset(preset)
    resume = resume or chat_id is not None
    for wrong, advice in (
        (raw and chat_template_kwargs, "--raw uses no template, and so none of its variables."),
        (raw and (system or image or tools), "--raw takes no --system, --image or --tools."),
        (raw and passages, "--passages needs a question, and --raw asks none."),
        ((raw or batch) and (resume or save), "--raw and --batch are no chat to save or continue."),
        (output and not batch, "--output is for --batch. Redirect a single reply with >."),
        ((column or batch_format) and not batch, "--column and --batch-format are for --batch."),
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
    options |= {name: value for name, value in more.items() if value is not None}
    options = with_files_read(chosen.options | options)
    with usage_errors():
        request_options(options)
    piped = None if batch else piped_input()
    # After a preset that names a model, a single argument is always the prompt.
    in_doubt = bool(words and not is_named and (batch or prompt or not chosen.model))
    if in_doubt and first_word.is_model(words, bool(piped or file or batch)):
        named, in_doubt = words.pop(0), False
    in_doubt = in_doubt and first_word.may_be_a_name(words[0])

    with contextlib.ExitStack() as stack:
        history = stack.enter_context(saved_chats.opened(bool(save))) if resume or save else None
        chat = saved_chats.reopen(history, chat_id) if history and resume else None
        if not (model := named or chosen.model):
            recent = (chat.model if chat else None, settings.model or saved_chats.last_model())
            model = starting_model(recent, settings.model)
            # With no model at all, the first argument can only have been meant as one.
            model = model or required(words.pop(0) if in_doubt else None)
        if not quiet:
            unexpected = model not in (named, chosen.model, settings.model, chat and chat.model)
            _introduce(model, chat, words[0] if in_doubt and words else None, unexpected)
        if system is None and not raw:
            system = chosen.system or (chat.settings.system if chat else None)
        if chat:
            options = chat.settings.options | options
        elif history:
            chat = Chat(history, ChatSettings(system or "", chosen.options))
        asked = question(words, file or [], piped, raw, passages)
        if chat:
            asked.attachments += map(attach, options.pop("images", ()))
        loading = with_settings(model, loading, chosen, settings)[1]
        job = Job(model, loading, settings.load, system or None, options, raw, quiet, passages)
        if batch:
            from localspec_tui.cli.batch import Batch

            raise typer.Exit(Batch(job, asked, column or []).run(batch, batch_format, output))
        keeper = None if save is False else history
        cut = saved_chats.cut_reply(chat) if chat and keeper and not asked.text() else None
        if not (cut or asked.text()):
            raise typer.BadParameter("There is no prompt. Give one, pipe one in, or use --file.")
        if cut and cut.content and options.keys() & {"json_schema", "grammar"}:
            raise typer.BadParameter(
                "A schema or a grammar cannot start in the middle of a reply. "
                "Ask again with a prompt, and give the reply more room."
            )
        if passages and not (cut or asked.content):
            raise typer.BadParameter(
                "--passages needs a question to search the files for. Ask one."
            )
        stats = sys.stderr.isatty() and not quiet if stats is None else stats
        raise typer.Exit(print_reply(job, cut or asked, chat, keeper, as_json, stats))


def _introduce(model: str, chat: Chat | None, first: str | None, unexpected: bool) -> None:
    """Says what the command line does not: the chat, the model, and that `first` is not one."""
    if chat:
        tell(f'Continuing chat {chat.id}, "{chat.title}".')
    if first and not chat:
        tell(f'Asking {model}, as "{first:.60}" is not a model.')
    elif unexpected:
        tell(f"Asking {model}.")
