"""What `run` makes of a reply."""

import collections
import dataclasses
import json
import sys
from typing import Any

import localspec
from localspec_tui import figures, hints
from localspec_tui.cli.output import tell
from localspec_tui.safe import safe


def stream(reply: "localspec.Reply") -> None:
    """The text as it comes, and then a line of JSON for each call of a tool."""
    shown = safe if sys.stdout.isatty() else str
    watched, begun = sys.stderr.isatty(), False
    try:
        for event in reply.events():
            match event:
                case localspec.Text(text):
                    print(shown(text), end="", flush=True)
                case localspec.Reasoning(text) if watched:
                    print(safe(text), end="", file=sys.stderr, flush=True)
                case localspec.Prefill():
                    begun = True  # Later notices are about this reply, and not about the model.
                case localspec.Notice(message) if watched or begun or hints.is_new(message):
                    tell(message)
    finally:
        if reply.partial_text and not reply.partial_text.endswith("\n"):
            print(flush=True)
    for call in reply.tool_calls:
        print(json.dumps(dataclasses.asdict(call)), flush=True)


def as_dict(reply: "localspec.Reply") -> dict[str, Any]:
    """Runs it to its end."""
    return {
        "text": reply.text(),
        "reasoning": reply.reasoning,
        "tool_calls": [dataclasses.asdict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "notices": reply.notices,
        "stats": reply.stats.as_dict(),
        "sources": _sources(reply),
    } | ({"logprobs": list(map(_logprob, reply.logprobs))} if reply.logprobs else {})


def usage(reply: "localspec.Reply") -> str:
    sources = _sources(reply)
    total = sum(sources.values())
    shares = [f"{count / total:.0%} {name}" for name, count in sources.items() if name != "target"]
    guessed = f" · text guessed: {', '.join(shares)}" if shares else ""
    return figures.usage(reply.stats) + guessed


def cut_short(reply: "localspec.Reply", max_tokens: int | None, context: int) -> str:
    """Which limit ended a reply of `length`."""
    if reply.stats.tokens == max_tokens:
        return f"The reply was cut off by --max-tokens {max_tokens}."
    return f"The reply was cut off by the context of {context} tokens. --context sets a larger one."


def _sources(reply: "localspec.Reply") -> dict[str, int]:
    """The characters of the answer, by who first wrote them."""
    counts = collections.Counter[str]()
    for event in reply.events():
        if isinstance(event, localspec.Text):
            counts[event.source] += len(event.text)
    return dict((+counts).most_common())


def _logprob(entry: localspec.Logprob) -> dict[str, Any]:
    top = {"top": list(map(_logprob, entry.top))} if entry.top else {}
    return {"token": entry.token, "text": entry.text, "logprob": entry.logprob} | top
