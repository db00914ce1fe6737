"""Starts the replies of `run`, prints them, and finds their faults."""

import collections
import dataclasses
import json
import sys
from collections.abc import Container, Sequence
from typing import Any

import localspec
from localspec.api import internal
from localspec_tui import figures, hints
from localspec_tui.cli.output import tell
from localspec_tui.safe import safe

PASSAGES_ADVICE = "With --passages the model gets only the parts of the files that fit."


def start(
    model: "localspec.Model",
    prompt: Any,
    system: str | None,
    raw: bool,
    options: dict[str, Any],
    label: str | None = "",
) -> "localspec.Reply":
    """Starts a reply. The error for a prompt that does not fit names the flags that help.

    The messages of a saved chat are cached under a `label`, as `internal.chat` takes it.
    """
    try:
        if label != "":
            first = [{"role": "system", "content": system}] if system else []
            return internal.chat(model, first + prompt, label, **options)
        return model.complete(prompt, **options) if raw else model.chat(prompt, system, **options)
    except localspec.ContextError as error:
        message = str(error).replace("a larger context", "a larger --context")
        if isinstance(prompt, list) and len(prompt) > 1 and not (raw or options.get("truncate")):
            message += " --truncate drops the oldest turns."
        error.args = (message,)
        raise


def stream(reply: "localspec.Reply", load_notices: Container[str], quiet: bool) -> None:
    """Prints the text as it comes, and then a line of JSON for each call of a tool.

    Where nobody watches, each of `load_notices` is given only the first time, or if `quiet` never.
    """
    shown = safe if sys.stdout.isatty() else str
    watched = sys.stderr.isatty() and not quiet
    try:
        for event in reply.events():
            match event:
                case localspec.Text(text):
                    print(shown(text), end="", flush=True)
                case localspec.Reasoning(text) if watched:
                    print(safe(text), end="", file=sys.stderr, flush=True)
                case localspec.Notice(message):
                    about_prompt = message not in load_notices
                    if watched or about_prompt or (not quiet and hints.is_new(message)):
                        tell(message)
    finally:
        if reply.partial_text and not reply.partial_text.endswith("\n"):
            print(flush=True)
    for call in reply.tool_calls:
        print(json.dumps(dataclasses.asdict(call)), flush=True)


def as_dict(reply: "localspec.Reply", notices: Sequence[str] = ()) -> dict[str, Any]:
    """Runs the reply to its end, and gives what `--json` prints."""
    return {
        "text": reply.text(),
        "reasoning": reply.reasoning,
        "tool_calls": [dataclasses.asdict(call) for call in reply.tool_calls],
        "invalid_tool_calls": [dataclasses.asdict(call) for call in reply.invalid_tool_calls],
        "finish_reason": reply.finish_reason,
        "notices": [*notices, *reply.notices],
        "stats": reply.stats.as_dict(),
        "sources": _sources(reply),
    } | ({"logprobs": list(map(_logprob, reply.logprobs))} if reply.logprobs else {})


def usage(reply: "localspec.Reply") -> str:
    sources = _sources(reply)
    total = sum(sources.values())
    shares = [f"{count / total:.0%} {name}" for name, count in sources.items() if name != "target"]
    guessed = f" · text guessed: {', '.join(shares)}" if shares else ""
    return figures.usage(reply.stats) + guessed


def fault(
    reply: "localspec.Reply", options: dict[str, Any], model: "localspec.Model"
) -> str | None:
    """Why a program cannot use the reply: a call is invalid, or the format asked for is cut off."""
    faults = [
        f"The call of {call.name!r:.100} is invalid, as {call.reason}. "
        f"Its arguments were {call.arguments!r:.2000}."
        for call in reply.invalid_tool_calls
    ]
    cut = reply.finish_reason == "length"
    if not (faults or reply.tool_calls):
        if options.get("json_schema") is not None and not _is_whole_json(reply.text(), cut):
            faults.append("The JSON is unfinished.")
        elif cut and options.get("grammar") is not None:
            faults.append("The text may be unfinished by its grammar.")
        elif cut and options.get("tool_choice", "auto") not in ("auto", "none"):
            faults.append("The call that is required is missing.")
    if cut and faults:
        faults.append(cut_short(reply, options, model))
    return " ".join(faults) or None


def cut_short(reply: "localspec.Reply", options: dict[str, Any], model: "localspec.Model") -> str:
    """Says which limit ended a reply of `length`."""
    recommended = internal.summary_of(model).sampling
    max_tokens = options.get("max_tokens", recommended.get("max_tokens"))
    if reply.stats.tokens == max_tokens:
        return f"The reply was cut off by --max-tokens {max_tokens}."
    limit = f"the context of {model.context} tokens"
    return f"The reply was cut off by {limit}. --context sets a larger one."


def _is_whole_json(text: str, cut: bool) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    # Of all that can be cut off, only a number still reads as JSON.
    return not (cut and text[-1].isdigit())


def _sources(reply: "localspec.Reply") -> dict[str, int]:
    """Counts the characters of the answer by their source: the target, or a proposer."""
    counts = collections.Counter[str]()
    for event in reply.events():
        if isinstance(event, localspec.Text):
            counts[event.source] += len(event.text)
    return dict((+counts).most_common())


def _logprob(entry: localspec.Logprob) -> dict[str, Any]:
    top = {"top": list(map(_logprob, entry.top))} if entry.top else {}
    return {"token": entry.token, "text": entry.text, "logprob": entry.logprob} | top
