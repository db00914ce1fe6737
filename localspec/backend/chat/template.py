"""Renders chat templates with llama.cpp, and parses replies with the parsers that it derives."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.backend.chat import shim
from localspec.backend.model.tokenizer import SpecialToken

Json = Mapping[str, Any]
Run = tuple[str, int]
"""A text, and the special token that it spells, or -1."""


@dataclass(frozen=True)
class ParsedReply:
    """A reply so far, split into its reasoning and its text."""

    reasoning: str = ""
    text: str = ""


class Template:
    """A Jinja chat template in libchat. Making or using one can raise `SandboxError`.

    `caps` are the capabilities that llama.cpp finds in it.
    """

    def __init__(self, source: str, bos: str, eos: str, specials: Sequence[SpecialToken]) -> None:
        shim.require()
        listed = [{"token": s.token, "text": s.spelling, "control": s.control} for s in specials]
        self._definition = _keyed(
            "define", source=_renamed(source), bos=bos, eos=eos, specials=listed
        )
        self.caps: Json = shim.ask(self._definition) or {}
        # llama.cpp can render some templates for which it finds no parser.
        self.bare = False

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        think: bool | str = True,
        generate: bool = True,
        variables: Json | None = None,
    ) -> str:
        request = self._request(messages, tools, think, variables) | {"generate": generate}
        return str(self.ask({"operation": "apply", **request})["prompt"])

    def rules(
        self, messages: Sequence[Json], think: bool | str = True, variables: Json | None = None
    ) -> "ReplyRules":
        return ReplyRules(self, _keyed("apply", **self._request(messages, (), think, variables)))

    def ask(self, request: Json, *needs: Json) -> Json:
        """If the child has lost its state, this sends the template and `needs` again first."""
        with shim.process.lock:
            if (answer := shim.ask(request)) is None:
                *_, answer = map(shim.ask, (self._definition, *needs, request))
        if answer is None:
            raise shim.ChatLibraryError("its process was ended")
        return answer

    def _request(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        think: bool | str,
        variables: Json | None,
    ) -> dict[str, Any]:
        effort = {"reasoning_effort": think} if isinstance(think, str) else {}
        named = {_renamed(name): value for name, value in (variables or {}).items()}
        return {
            "template": self._definition["key"],
            "messages": messages,
            "tools": tools,
            "generate": True,
            "think": bool(think),
            "variables": {name: json.dumps(value) for name, value in (effort | named).items()},
            "bare": self.bare,
        }


class ReplyRules:
    """llama.cpp's parser of one reply's reasoning and text, with the markers that it uses.

    The parser reads `lead`, the end of the prompt, first. Control tokens that are `preserved` must
    reach it.
    """

    def __init__(self, template: Template, request: Json) -> None:
        self._template, self._request = template, request
        found = template.ask(request)
        self.lead: str = found["lead"]
        self.preserved: list[str] = found["preserved"]
        self.stops: list[str] = found["stops"]
        self.opening: str = found["opening"]
        self.closings: list[str] = found["closings"]

    def parse(self, runs: Sequence[Run], whole: bool) -> ParsedReply:
        request = {"operation": "parse", "parser": self._request["key"], "whole": whole}
        found = self._template.ask(request | {"runs": runs}, self._request)
        return ParsedReply(found["reasoning"], found["text"])


def _keyed(operation: str, **request: Any) -> Json:
    key = hashlib.sha256(json.dumps(request).encode()).hexdigest()
    return {"operation": operation, "key": key, **request}


def _renamed(text: str) -> str:
    """Renames `date_string`, which llama.cpp sets to today, so that prompts stay cacheable."""
    return re.sub(r"\bdate_string\b", "own_date_string", text)
