"""Finds out what a chat template supports, by rendering small chats with marker texts (`Qq1`)."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from localspec.backend.chat.shim import ChatLibraryError
from localspec.backend.chat.template import ReplyRules, Template
from localspec.backend.model.tokenizer import Tokenizer
from localspec.events import ToolCall
from localspec.options import EFFORTS
from localspec.text.input import format_probe
from localspec.text.input.messages import Message, for_template
from localspec.text.output.reasoning import ReasoningTags, find_tags
from localspec.text.tools.call_format import CallFormat
from localspec.text.tools.tool_set import schema_variants

_SWITCH = "enable_thinking"
_QUESTION = Message("user", "Qq1")
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_FUNCTION = {"name": format_probe.PROBE, "description": "Qq2", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLING = Message("assistant", "", calls=(ToolCall("", format_probe.PROBE, {"text": "Qq3"}),))
_RESULT = Message("tool", "Qq4")


def sample_chat(last_role: str) -> list[dict[str, Any]]:
    """A minimal chat that ends with this role, for where only the end of a chat matters."""
    return for_template([_QUESTION, _CALLING, _RESULT] if last_role == "tool" else [_QUESTION])


class TemplateCaps:
    """A chat template with its capabilities. Any member may raise `SandboxError`.

    A `supports_` property is true if the template renders such a chat without losing or moving
    text.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._specials = source, tokenizer.specials
        self._ends = [tokenizer.piece(t).decode(errors="replace") for t in tokenizer.end_tokens]
        self._bos, self._eos = (
            tokenizer.piece(token).decode(errors="replace")
            for token in (tokenizer.bos, tokenizer.eos)
        )
        self.rules: ReplyRules | None = None
        self.template = Template(source, self._bos, self._eos, self._specials)
        try:
            self.rules = self.template.rules(sample_chat("user"))
        except ChatLibraryError:
            self.template.bare = True
        self.tags = find_tags(source, {special.spelling for special in tokenizer.specials})
        if self.rules and self.rules.opening and self.rules.closings:
            self.tags = ReasoningTags(self.rules.opening, self.rules.closings[0].strip())

    def effort(self, think: bool | str | None, variables: Mapping[str, Any]) -> bool | str:
        """The `think` option as the template takes it: a switch, or the nearest effort it knows."""
        if think is None:
            return self._thinks_by_default or self._opens_reasoning(variables)
        levels = self.template.caps["reasoning_effort_levels"]
        known = [effort for effort in EFFORTS if effort in levels]
        if not (isinstance(think, str) and known):
            return bool(think)
        return min(known, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(think)))

    @cached_property
    def supports_system(self) -> bool:
        has_role = self.template.caps["supports_system_role"]
        return bool(has_role) and self._keeps("system", "user")

    @cached_property
    def supports_later_system(self) -> bool:
        return self._keeps("system", "user", "assistant", "system", "user", "system")

    @cached_property
    def supports_any_order(self) -> bool:
        return self._keeps("user", "user")

    @cached_property
    def supports_parallel_calls(self) -> bool:
        calls = (*_CALLING.calls, ToolCall("", format_probe.PROBE, {"text": "Qq5"}))
        whole = self._render(
            [_QUESTION, Message("assistant", "", calls=calls), _RESULT, _RESULT], _TOOLS
        )
        return "Qq3" in whole and "Qq5" in whole

    @cached_property
    def supports_text_beside_call(self) -> bool:
        return self._keeps_text([replace(_CALLING, content="Qq5", reasoning="Qq6")])

    @cached_property
    def supports_text_before_call(self) -> bool:
        """Whether the assistant's text may be a message of its own, just before its call."""
        return self._keeps_text([Message("assistant", "Qq5"), _CALLING])

    @cached_property
    def supports_lone_result(self) -> bool:
        return self._keeps("user", "tool")

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self._render([_QUESTION], think=True) != self._render([_QUESTION], think=False)

    @cached_property
    def _thinks_by_default(self) -> bool:
        """common_chat_templates_apply always sets the switch, so this renders a copy without it."""
        if _SWITCH not in self._source or not self.has_thinking_switch:
            return True
        source = self._source.replace(_SWITCH, "never_set")
        unswitched = Template(source, self._bos, self._eos, self._specials)
        unswitched.bare = True
        return unswitched.render(sample_chat("user")) != self._render([_QUESTION], think=False)

    @cached_property
    def answer_opening(self) -> str:
        """Markup that an answer begins with, such as gpt-oss's final channel. Most have none."""
        prompt = self._render([_QUESTION], think=False)
        whole = self._render([_QUESTION, Message("assistant", "Qq2")], think=False, generate=False)
        if not (self.rules and whole.startswith(prompt) and "Qq2" in whole):
            return ""
        rest = opening = whole[len(prompt) : whole.index("Qq2")]
        for markup in (self._eos, *((self.tags.opening, self.tags.closing) if self.tags else ())):
            rest = rest.replace(markup, "")
        return opening if rest.strip() else ""

    @cached_property
    def channel_markup(self) -> tuple[str, str] | None:
        """What comes before a channel of reasoning, and between it and the answer's text."""
        reply = Message("assistant", "Qq2", reasoning="Qq3")
        prompt, whole = self._render([_QUESTION]), self._render([_QUESTION, reply], generate=False)
        found = re.match("(.*)Qq3(.*)Qq2", whole.removeprefix(prompt), re.DOTALL)
        is_channel = self.answer_opening and whole.startswith(prompt)
        return (found[1], found[2]) if found and is_channel else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The template's own format of tool calls, if it renders tools and a grammar can say it."""
        whole = self._render([_QUESTION, _CALLING, _RESULT], _TOOLS)
        if not all(f"Qq{number}" in whole for number in range(1, 5)):
            return None
        return format_probe.learn(
            lambda message: self._render([_QUESTION, message], _TOOLS, think=False, generate=False),
            [*self._ends, *(self.rules.stops if self.rules else ())],
            self._specials,
            self.tags,
            channels=bool(self.answer_opening),
        )

    def renderable_tools(self, tools: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]] | None:
        """The first variant of the tools' schemas that the template can render, if any."""
        if not self.call_format:
            return None
        return next(
            (each for each in schema_variants(tools) if self._render([_QUESTION], each)), None
        )

    def _opens_reasoning(self, variables: Mapping[str, Any]) -> bool:
        if not (variables and self.tags):
            return False
        prompt = self._render([_QUESTION], think=False, variables=variables)
        opens = prompt.rstrip().endswith(self.tags.opening)
        return opens and prompt != self._render([_QUESTION], think=False)

    def _keeps_text(self, turn: Sequence[Message]) -> bool:
        """Whether the turn's text is rendered, both as the latest turn and as an earlier one."""
        chat = [_QUESTION, *turn, _RESULT]
        later = [*chat, Message("assistant", "Qq7"), Message("user", "Qq8")]
        shown = (self._render(each, _TOOLS) for each in (chat, later))
        return all("Qq5" in text and "Qq3" in text for text in shown)

    def _keeps(self, *roles: str) -> bool:
        """Whether messages of these roles are each rendered once, in order."""
        messages = [Message(role, f"Qq{index}") for index, role in enumerate(roles)]
        whole = self._render(messages)
        places = [whole.find(m.content) for m in messages if whole.count(m.content) == 1]
        return len(places) == len(messages) and places == sorted(places)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        think: bool = True,
        generate: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self.template.render(for_template(messages), tools, think, generate, variables)
        except ChatLibraryError:
            return ""
