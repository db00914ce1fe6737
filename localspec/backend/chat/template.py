"""A chat template as llama.cpp renders it, and its rules for replies."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.backend.chat import shim
from localspec.backend.tokenizer import Special

Json = Mapping[str, Any]
Run = tuple[str, int]
"""A text, and the special token that it spells, or -1."""

_PATTERN, _WHOLE_PATTERN = 2, 3


@dataclass(frozen=True)
class Parsed:
    """A reply so far. A call is a name and the JSON of its arguments, and may be unfinished."""

    reasoning: str = ""
    text: str = ""
    calls: Sequence[tuple[str, str]] = ()


class Template:
    """Raises `shim.Absent`, or `guarded.Failure` as its methods do."""

    def __init__(self, source: str, bos: str, eos: str, specials: Sequence[Special]) -> None:
        shim.require()
        listed = [{"token": s.token, "text": s.spelling, "control": s.control} for s in specials]
        self._definition = _keyed("define", source=source, bos=bos, eos=eos, specials=listed)
        self.abilities: Json = shim.ask(self._definition) or {}
        # llama.cpp can render some templates for which it finds no parser.
        self.bare = False

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        think: bool | str = True,
        generate: bool = True,
    ) -> str:
        request = self._request(messages, tools, think) | {"generate": generate}
        return str(self.ask({"operation": "apply", **request})["prompt"])

    def rules(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        think: bool | str = True,
        choice: str = "auto",
        parallel: bool = False,
    ) -> "Rules":
        request = self._request(messages, tools, think) | {"choice": choice, "parallel": parallel}
        return Rules(self, _keyed("apply", **request))

    def ask(self, request: Json, *needs: Json) -> Json:
        with shim.process.lock:
            if (answer := shim.ask(request)) is None:
                *_, answer = map(shim.ask, (self._definition, *needs, request))
        if answer is None:
            raise shim.Refused("its process was ended")
        return answer

    def _request(
        self, messages: Sequence[Json], tools: Sequence[Json], think: bool | str
    ) -> dict[str, Any]:
        return {
            "template": self._definition["key"],
            "messages": messages,
            "tools": tools,
            "choice": "none",
            "parallel": False,
            "generate": True,
            "think": bool(think),
            "effort": think if isinstance(think, str) else None,
            "bare": self.bare,
        }


class Rules:
    """The parser reads `lead`, the end of the prompt, and then the reply.

    So does `grammar` unless it has `triggers`, which are regular expressions. `call_rules` are its
    rules that begin with a call. Control tokens that are `preserved` must reach the parser.
    """

    def __init__(self, template: Template, request: Json) -> None:
        self._template, self._request = template, request
        found = template.ask(request)
        self.lead: str = found["lead"]
        self.grammar: str = found["grammar"]
        self.triggers = tuple(_pattern(**each) for each in found["triggers"] if found["lazy"])
        self.call_rules: list[str] = found["call_rules"]
        self.preserved: list[str] = found["preserved"]
        self.stops: list[str] = found["stops"]
        self.opening: str = found["opening"]
        self.closings: list[str] = found["closings"]

    def parse(self, runs: Sequence[Run], whole: bool) -> Parsed:
        request = {"operation": "parse", "parser": self._request["key"], "whole": whole}
        found = self._template.ask(request | {"runs": runs}, self._request)
        calls = [(call["name"], call["arguments"]) for call in found["calls"]]
        return Parsed(found["reasoning"], found["text"], calls)


def _keyed(operation: str, **request: Any) -> Json:
    key = hashlib.sha256(json.dumps(request).encode()).hexdigest()
    return {"operation": operation, "key": key, **request}


def _pattern(kind: int, text: str) -> str:
    return {_PATTERN: text, _WHOLE_PATTERN: f"^(?:{text})$"}.get(kind, re.escape(text))
