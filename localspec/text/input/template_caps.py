"""What a chat template can do, learned by rendering small chats with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from localspec.backend.chat.shim import ChatLibraryError
from localspec.backend.chat.template import ReplyRules, Template
from localspec.backend.model.tokenizer import Tokenizer
from localspec.events import ToolCall
from localspec.options import EFFORTS
from localspec.text.input import format_probe, history
from localspec.text.input.messages import Message
from localspec.text.input.special_tokens import SpecialTokens
from localspec.text.output.reasoning import ReasoningTags, find_tags
from localspec.text.tools.call_format import CallFormat
from localspec.text.tools.tool_set import spellings

_SWITCH = "enable_thinking"
_ASK = Message("user", "Qq1")
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_FUNCTION = {"name": format_probe.PROBE, "description": "Qq2", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLING = Message("assistant", "", calls=(ToolCall("", format_probe.PROBE, {"text": "Qq3"}),))
_RESULT = Message("tool", "Qq4")


def sample_chat(last_role: str) -> list[dict[str, Any]]:
    """Stands in for a chat where only its end matters."""
    return history.as_json([_ASK, _CALLING, _RESULT] if last_role == "tool" else [_ASK])


class TemplateCaps:
    """Members raise `guarded.Failure`."""

    def __init__(self, source: str, tokenizer: Tokenizer, markup: SpecialTokens) -> None:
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
        """The nearest that the template knows. A variable may be a switch of the template's own."""
        if think is None:
            return self._thinks_unasked or self._opens_reasoning(variables)
        levels = self.template.caps["reasoning_effort_levels"]
        known = [effort for effort in EFFORTS if effort in levels]
        if not (isinstance(think, str) and known):
            return bool(think)
        return min(known, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(think)))

    @cached_property
    def takes_system(self) -> bool:
        has_role = self.template.caps["supports_system_role"]
        return bool(has_role) and self._keeps("system", "user")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps("system", "user", "assistant", "system", "user", "system")

    @cached_property
    def takes_any_order(self) -> bool:
        return self._keeps("user", "user")

    @cached_property
    def takes_several_calls(self) -> bool:
        calls = (*_CALLING.calls, ToolCall("", format_probe.PROBE, {"text": "Qq5"}))
        whole = self._render(
            [_ASK, Message("assistant", "", calls=calls), _RESULT, _RESULT], _TOOLS
        )
        return "Qq3" in whole and "Qq5" in whole

    @cached_property
    def takes_text_beside_call(self) -> bool:
        return self._keeps_text([replace(_CALLING, content="Qq5", reasoning="Qq6")])

    @cached_property
    def takes_text_before_call(self) -> bool:
        """Whether the text may be a message of its own, which the call's follows."""
        return self._keeps_text([Message("assistant", "Qq5"), _CALLING])

    @cached_property
    def takes_lone_result(self) -> bool:
        return self._keeps("user", "tool")

    @cached_property
    def switches_thinking(self) -> bool:
        return self._render([_ASK], think=True) != self._render([_ASK], think=False)

    @cached_property
    def _thinks_unasked(self) -> bool:
        """llama.cpp always sets the switch, so this tries a copy that cannot see it."""
        if _SWITCH not in self._source or not self.switches_thinking:
            return True
        source = self._source.replace(_SWITCH, "never_set")
        unswitched = Template(source, self._bos, self._eos, self._specials)
        unswitched.bare = True
        return unswitched.render(sample_chat("user")) != self._render([_ASK], think=False)

    @cached_property
    def answer_opening(self) -> str:
        """Markup that an answer begins with, such as gpt-oss's final channel. Most have none."""
        prompt = self._render([_ASK], think=False)
        whole = self._render([_ASK, Message("assistant", "Qq2")], think=False, generate=False)
        if not (self.rules and whole.startswith(prompt) and "Qq2" in whole):
            return ""
        rest = opening = whole[len(prompt) : whole.index("Qq2")]
        for markup in (self._eos, *((self.tags.opening, self.tags.closing) if self.tags else ())):
            rest = rest.replace(markup, "")
        return opening if rest.strip() else ""

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The template's own, if tools, calls and results all show, and it can be enforced."""
        whole = self._render([_ASK, _CALLING, _RESULT], _TOOLS)
        if not all(f"Qq{number}" in whole for number in range(1, 5)):
            return None
        return format_probe.learn(
            lambda message: self._render([_ASK, message], _TOOLS, think=False, generate=False),
            [*self._ends, *(self.rules.stops if self.rules else ())],
            self._specials,
            self.tags,
            channels=bool(self.answer_opening),
        )

    def shown(self, tools: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]] | None:
        """The tools as the template's own format takes them, if it does."""
        if not self.call_format:
            return None
        return next((each for each in spellings(tools) if self._render([_ASK], each)), None)

    def _opens_reasoning(self, variables: Mapping[str, Any]) -> bool:
        if not (variables and self.tags):
            return False
        prompt = self._render([_ASK], think=False, variables=variables)
        return prompt != self._render([_ASK], think=False) and prompt.rstrip().endswith(
            self.tags.opening
        )

    def _keeps_text(self, turn: Sequence[Message]) -> bool:
        """Whether its text shows, in the latest turn and in an earlier one."""
        chat = [_ASK, *turn, _RESULT]
        later = [*chat, Message("assistant", "Qq7"), Message("user", "Qq8")]
        shown = (self._render(each, _TOOLS) for each in (chat, later))
        return all("Qq5" in text and "Qq3" in text for text in shown)

    def _keeps(self, *roles: str) -> bool:
        """Whether messages of these roles all show once, in order."""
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
            return self.template.render(
                history.as_json(messages), tools, think, generate, variables
            )
        except ChatLibraryError:
            return ""
