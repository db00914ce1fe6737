"""Infers a template's format of tool calls by rendering a few sample calls with it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from localspec.backend.interface import shared_length
from localspec.backend.model.tokenizer import SpecialToken
from localspec.events import ToolCall
from localspec.text.input.messages import Message
from localspec.text.output.reasoning import ReasoningTags
from localspec.text.tools.call_format import ID, NAME, ArgumentSyntax, CallFormat
from localspec.text.tools.call_parser import CallParser

Render = Callable[[Message], str]
"""A function that renders a chat ending in this assistant's message, or "" if that fails."""

PROBE = "probe"
_IDS = "Qq6Qq6Qq6", "Qq7Qq7Qq7"
_KEY, _VALUE, _ANSWER = "qk", "Qq3", "Qq2"
_SAMPLES = {"string": _VALUE, "integer": 7351, "number": 7351.5, "boolean": True}
_MIXED = {"qa": "x y", "qb": [1, {"qc": "z"}], "qd": True, "qe": -2.5}
_TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_UNITS = re.compile(rf"{_TAG}|\w+|\s|.")
_HARMONY, _MUSE = "to=functions", "<atem:function_calls>"


def learn(
    render: Render,
    ends: Sequence[str],
    specials: Sequence[SpecialToken],
    tags: ReasoningTags | None,
    channels: bool,
) -> CallFormat | None:
    """The template's format, or None if a `CallFormat` cannot describe it.

    `ends` are the texts that end the model's turn. `channels` says that an answer needs a header.
    """
    renderer = _CallRenderer(render, ends, tags)
    try:
        learned = _format(renderer)
    except ValueError:
        return None
    if learned.heads[0].startswith(_HARMONY):
        learned = _harmony(learned)
    elif _MUSE in learned.heads[0]:
        # The recipient may be the user too, so only this tag says that a call has begun.
        [head] = learned.heads
        learned = replace(learned, heads=(head, head[head.index(_MUSE) :]), triggers=(_MUSE,))
    elif channels:  # Nothing in such a head tells a call from another message before the name.
        return None
    else:
        learned = _with_variants(learned, reasons=bool(tags))
    if not _round_trips(learned, renderer):
        return None
    tokens = {special.spelling: special.token for special in specials}
    trigger = learned.triggers[0] if learned.triggers and not learned.anchor else ""
    syntax = replace(
        learned.syntax, delimiter_token=tokens.get(learned.syntax.delimiter or NAME, -1)
    )
    return replace(learned, syntax=syntax, trigger_token=tokens.get(trigger or NAME, -1))


class _CallRenderer:
    """Renders calls, and cuts the result down to the text that the model itself would generate."""

    def __init__(self, render: Render, ends: Sequence[str], tags: ReasoningTags | None) -> None:
        self._render, self._tags = render, tags
        self._ends = re.compile("|".join(map(re.escape, filter(None, ends))) or "(?!)")
        self._plain = render(Message("assistant", _ANSWER))

    def of(self, *arguments: dict[str, object]) -> str:
        calls = tuple(ToolCall(id, PROBE, each) for id, each in zip(_IDS, arguments, strict=False))
        whole = self._render(Message("assistant", "", calls=calls))
        # An answer may have a recipient too.
        turn = whole.removeprefix(_shared_start(self._plain, whole).removesuffix("to=")).lstrip()
        if self._tags and turn.startswith(self._tags.opening):
            turn = turn.partition(self._tags.closing)[2]
        own, *later = self._ends.split(turn)
        ending = self._plain.partition(_ANSWER)[2]
        # Command R+ ends no turn after a call, and goes straight on to instructions of its own.
        if any(text.strip() and text in own for text in self._ends.split(ending)[1:]):
            return ""
        return (own if later else own.removesuffix(ending)).strip()


def _format(renderer: _CallRenderer) -> CallFormat:
    """Splits a rendered call into its parts. Raises `ValueError` if the template omits one."""
    before, key_closing, after = _around(renderer.of({_KEY: _VALUE}), _VALUE)
    if re.search(r'\{\s*"\Z', before) and re.fullmatch(r'":\s*"', key_closing):
        syntax, head, closing = ArgumentSyntax(), before.rpartition("{")[0], after.partition("}")[2]
    elif before.endswith("(") and key_closing in ("='", '="'):
        syntax, head, closing = (
            ArgumentSyntax("python"),
            before[:-1],
            _without(after, key_closing[1] + ")"),
        )
    elif before.endswith("{") and re.fullmatch(f":({_TAG})", key_closing):
        quote = key_closing[1:]
        syntax, head, closing = (
            ArgumentSyntax("gemma", quote),
            before[:-1],
            _without(after, quote + "}"),
        )
    else:
        syntax, head, closing = _tags(renderer, before, after)
    # The second call's head ends where its key begins, but for what opens the arguments.
    opener = before[len(head) :]
    between = renderer.of({_KEY: _VALUE}, {_KEY: _VALUE}).partition(_VALUE)[2]
    between, second, _ = between.partition(opener + _KEY)
    next_head = between.removeprefix(after.removesuffix(closing)) if second else ""
    head, next_head, closing = _frames(head, next_head, closing)
    if NAME not in head or head.startswith(NAME):
        raise ValueError(head)
    trigger = re.match(f"(?s).*?({_TAG})|<.+", re.split(f"[{NAME}{ID}]", head)[0])
    return CallFormat((head,), next_head, closing, syntax, (trigger[0],) if trigger else ())


def _tags(renderer: _CallRenderer, before: str, after: str) -> tuple[ArgumentSyntax, str, str]:
    """The syntax, the head and the closing, where each argument stands between tags."""
    empty = renderer.of({})
    head = _shared_start(empty, before).removesuffix("<").rstrip()
    closing = empty[len(head) :].strip()
    if not (closing and after.endswith(closing)):
        raise ValueError(after)
    delimiter = after.removesuffix(closing)
    # A value on lines of its own ends only at a whole line, as llama.cpp has it.
    delimiter = delimiter if delimiter.startswith("\n") else delimiter.rstrip()
    closings: dict[str, set[str]] = {}
    others = {"array": ([7351], r"\["), "object": ({"qc": 1}, r"\{"), "null": (None, "null|None|$")}
    starts = {kind: (value, "Qq3|7351|[Tt]rue") for kind, value in _SAMPLES.items()}
    for kind, (value, start) in (starts | others).items():
        rest = renderer.of({_KEY: value}).partition(_KEY)[2].rpartition(delimiter)[0]
        # The value starts after the last tag, since a tag may name its type.
        found = re.match(rf"(.*>\s*)(?:{start})", rest, re.DOTALL)
        if found:
            closings.setdefault(found[1], set()).add(kind)
        elif kind != "null":
            raise ValueError(rest)
    key_closings = tuple((text, frozenset(kinds)) for text, kinds in closings.items())
    key_opening = before[len(head) :].lstrip()
    if (
        len(delimiter) < 3
        or delimiter[0] in delimiter[1:-1]
        or _KEY in delimiter
        or not key_opening
    ):
        raise ValueError(after)
    return ArgumentSyntax("tags", delimiter, -1, key_opening, key_closings), head, closing


def _shared_start(first: str, second: str) -> str:
    """The common prefix of two texts, in whole tags and words."""
    units = _UNITS.findall(first)
    return "".join(units[: shared_length(units, _UNITS.findall(second))])


def _around(turn: str, value: str) -> tuple[str, str, str]:
    """The text before the key, between it and the value, and after the value."""
    before, rest = turn.split(_KEY)
    between, after = rest.split(value)
    return before, between, after


def _without(text: str, start: str) -> str:
    if not text.startswith(start):
        raise ValueError(text)
    return text.removeprefix(start)


def _frames(*texts: str) -> list[str]:
    """The texts with `NAME` and `ID` in place of the sample's. An id may be a call's number."""
    ids = re.compile("|".join([*_IDS, rf'(?<=")\d(?=")|(?<={PROBE}:)\d']))
    return [ids.sub(ID, text).replace(PROBE, NAME) for text in texts]


def _with_variants(learned: CallFormat, reasons: bool) -> CallFormat:
    """Adds the heads that models are known to write, though their templates do not."""
    [head] = learned.heads
    if head.startswith('{"name"'):  # Llama 3
        return replace(learned, heads=(head, '{"type": "function", ' + head[1:]))
    if head.startswith("<tool_call>\n<function=") and not reasons:  # Qwen3-Coder
        return replace(learned, heads=(head, head.removeprefix("<tool_call>\n")))
    return learned


def _harmony(learned: CallFormat) -> CallFormat:
    """gpt-oss names the tool before or after the channel, and may name the arguments' type."""
    channels = [f"<|channel|>{name}" for name in ("commentary", "analysis")]
    starts = [f"{_HARMONY}.{NAME}{channel}" for channel in channels]
    starts += [f"{channel} {_HARMONY}.{NAME}" for channel in channels]
    types = " <|constrain|> json", f" {ID}", ""
    return replace(
        learned,
        heads=tuple(f"{start}{kind}<|message|>" for start in starts for kind in types),
        triggers=(_HARMONY, *(f"{channel} {_HARMONY}" for channel in channels)),
        anchor="<|start|>assistant",
    )


def _round_trips(learned: CallFormat, renderer: _CallRenderer) -> bool:
    """Whether the parser recovers sample calls from the template's rendering of them."""
    wanted: list[dict[str, object]] = [_MIXED, {}] if learned.next_head else [_MIXED]
    kinds = {"qa": "string", "qb": "array", "qd": "boolean", "qe": "number"}
    reader = CallParser(learned, lambda _, key: frozenset({kinds.get(key, "string")}))
    reader.feed(renderer.of(*wanted))
    reader.finish()
    try:
        read = [(call.name, json.loads(call.arguments)) for call in reader.calls]
    except ValueError:
        return False
    return read == [(PROBE, arguments) for arguments in wanted] and not reader.rest.strip()
