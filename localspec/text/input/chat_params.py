"""Renders one chat request's prompt, and derives the grammar and the parser of its reply."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from localspec.backend.grammar import matcher
from localspec.backend.grammar.definition import Grammar
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.sandbox import SandboxError
from localspec.errors import GrammarError
from localspec.options import RequestOptions
from localspec.text.input import generic_tools, history
from localspec.text.input.messages import IMAGE, Message, for_template
from localspec.text.input.placeholders import NumberPlaceholders
from localspec.text.input.special_tokens import SpecialTokens
from localspec.text.input.template_caps import TemplateCaps, sample_chat
from localspec.text.input.variables import variables_of
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.parser import CallParams, ParserParams
from localspec.text.tools import tool_grammar
from localspec.text.tools.call_format import SPACE, CallFormat, escaped, trigger_patterns
from localspec.text.tools.tool_set import tool_set_of


class ChatParams:
    """One request's tools, thinking mode and template variables, applied to a chat template.

    `begun` is the start of the reply, which is empty unless the chat ends with the assistant's
    message. A template with an `answer_opening`, such as gpt-oss's, puts reasoning, calls and the
    answer in separate channels.
    """

    def __init__(
        self,
        caps: TemplateCaps,
        special_tokens: SpecialTokens,
        options: RequestOptions,
        last_role: str,
        begun: Message,
    ) -> None:
        self._caps, self._special_tokens = caps, special_tokens
        self._tools = tools = tool_set_of(options)
        structured = options["json_schema"] is not None or options["grammar"] is not None
        self._constrained = structured or tools.forced
        self._answer_prefix: str = self._protect(begun.content)
        think, variables = variables_of(options)
        self._variables, self._schemas = self._protect(variables), self._protect(tools.schemas)
        self._format: CallFormat | None = None
        if tools.schemas:
            renderable = caps.renderable_tools(self._schemas)
            self._format = caps.call_format if renderable else generic_tools.FORMAT
            self._schemas = renderable or self._schemas
        self._generic = self._format is generic_tools.FORMAT
        # Only the template's own format of calls can lead the model from one channel to the next.
        one_channel = self._generic or (structured and not tools.schemas)
        cannot_reason = bool(one_channel and caps.answer_opening)
        must_answer = bool(begun.content) or cannot_reason
        self._reasoning_prefix: str = ""
        keeps_reasoning = begun.reasoning.strip() and think is not False and not cannot_reason
        if keeps_reasoning and (caps.channel_markup if caps.answer_opening else caps.tags):
            self._reasoning_prefix = self._protect(begun.reasoning)
            self._think = caps.effort(think or True, self._variables)
        else:
            self._think = False if must_answer else caps.effort(think, self._variables)
        self._starts_at_answer = must_answer or not (self._think or tools.schemas)
        self._rules = None
        if caps.rules:
            chat = sample_chat(last_role if tools.schemas and not self._generic else "user")
            self._rules = caps.template.rules(chat, self._think, self._variables)

    def prompt(self, chat: Sequence[Message], tokenizer: Tokenizer) -> tuple[str, EncodedPrompt]:
        """The prompt's text, and an `EncodedPrompt` that lacks only its tokens."""
        caps, rules, format = self._caps, self._rules, self._format
        rendered = self._render(chat)
        ending, thinking = self._ending(rendered, rules.lead if rules else "")
        # The tags are withheld where the model must not open another block of reasoning.
        in_answer_channel = self._starts_at_answer and caps.answer_opening
        no_new_block = not self._think and (self._constrained or in_answer_channel)
        tags = None if no_new_block or self._answer_prefix else caps.tags
        stops = tuple(rules.stops) if rules else ()
        markers = [*stops, *((tags.opening, tags.closing) if tags else ())]
        params = None
        in_channels = caps.answer_opening and not self._starts_at_answer
        if rules and (in_channels or self._call_in_reasoning):
            lead = rules.lead + ending + self._answer_prefix
            markers += rules.preserved
            headers = [format.anchor, *format.triggers] if format else []
            markup = " ".join([*markers, lead, caps.answer_opening, *headers])
            parsed_tags = caps.tags if rules.closings else None
            runs = self._special_tokens.runs(lead)
            params = ParserParams(rules, runs, markup, parsed_tags, thinking and bool(parsed_tags))
        preserved = _tokens_in([*markers, *(format.texts if format else ())], tokenizer)
        prompt = EncodedPrompt([], tags, thinking, stops, parser_params=params, preserved=preserved)
        prompt = replace(prompt, continues_reasoning=thinking and bool(self._reasoning_prefix))
        if format:
            prompt = self._with_tools(prompt, format, ending, tokenizer)
        return rendered + ending + self._answer_prefix, prompt

    @property
    def _call_in_reasoning(self) -> str:
        """The start of a call, if the model may write it without closing its reasoning."""
        if not (self._rules and self._format) or self._generic or self._constrained:
            return ""
        return next((each for each in self._format.triggers if each in self._rules.closings), "")

    def _render(self, messages: Sequence[Message]) -> str:
        caps, schemas = self._caps, self._schemas
        chat = [self._protect_message(message) for message in messages]
        if self._generic or (any(message.uses_tools for message in chat) and not caps.call_format):
            chat, schemas = list(generic_tools.rewritten(chat, schemas)), ()
        numbers = NumberPlaceholders()
        for at, message in enumerate(chat):
            if message.calls and caps.call_format:
                nulls = caps.call_format.syntax.kind == "gemma"
                calls = (
                    replace(call, arguments=numbers.hide(call.arguments, True, nulls))
                    for call in message.calls
                )
                chat[at] = replace(message, calls=tuple(calls))
        listed, tools = for_template(history.normalize_messages(chat, caps)), numbers.hide(schemas)
        rendered = caps.template.render(listed, tools, self._think, variables=self._variables)
        return numbers.restore(rendered)

    def _ending(self, rendered: str, lead: str) -> tuple[str, bool]:
        """The text to add that opens, holds or closes the reasoning, and if it is then open."""
        caps, tags = self._caps, self._caps.tags
        reasoning, answers = self._reasoning_prefix, bool(self._answer_prefix)
        if reasoning and caps.channel_markup:
            opening, closing = caps.channel_markup
            return (
                (opening + reasoning + closing, False) if answers else (opening + reasoning, True)
            )
        if self._starts_at_answer and caps.answer_opening:
            return caps.answer_opening, False
        if not tags:
            return "", False
        after = lead.rpartition(tags.opening)[2] if tags.opening in lead else tags.closing
        opened = rendered.rstrip().endswith(tags.opening) or tags.closing not in after
        gap = "\n" if tags.closing == "</think>" else ""
        if reasoning:
            # A tag that ends in a word, as Gemma's does, has a line to itself too.
            line_break = "\n" if gap or tags.opening[-1].isalpha() else ""
            opening = ("" if opened else tags.opening) + line_break
            if opened and rendered[-1].isspace():
                opening = ""
            if answers:
                return f"{opening}{reasoning.rstrip(gap)}{gap}{tags.closing}{gap}{gap}", False
            return opening + reasoning, True
        if self._think:
            opens = not opened and self._constrained and caps.answer_opening
            return (tags.opening, True) if opens else ("", opened)
        if opened:
            return f"{gap}{tags.closing}{gap}{gap}", False
        if caps.has_thinking_switch or rendered.rstrip().endswith(tags.closing):
            return "", False
        return f"{tags.opening}{gap}{gap}{tags.closing}{gap}{gap}", False

    def _with_tools(
        self, prompt: EncodedPrompt, format: CallFormat, ending: str, tokenizer: Tokenizer
    ) -> EncodedPrompt:
        """Adds the grammar of the calls, and the parser's settings for them."""
        tools, ends_reasoning = self._tools, self._call_in_reasoning
        # After a channel of reasoning, the model starts another message.
        anchor = format.anchor if ending and not self._starts_at_answer else ""
        lead = ""
        if self._constrained and not self._generic and self._caps.answer_opening:
            lead = escaped(anchor) + SPACE
        elif tools.forced and (prompt.tags or not format.exact):
            lead = r"[ \n]{0,2}"
        functions = [tool["function"] for tool in tools.allowed]
        written = _grammar(format, json.dumps(functions), tools.parallel, lead, prompt.stops)
        schemas = {each["name"]: json.dumps(each["parameters"]) for each in functions}
        grammar = Grammar(
            written.text,
            "calls",
            preserved=_tokens_in([*format.texts, *prompt.stops], tokenizer),
            delimiter=format.syntax.delimiter_token,
            ends_reasoning=ends_reasoning,
        )
        if not self._constrained:
            tokens = (format.trigger_token,) if format.trigger_token >= 0 else ()
            patterns = trigger_patterns(format, list(schemas))
            grammar = replace(grammar, trigger_tokens=tokens, trigger_patterns=patterns)
        elif not tools.forced:
            opening = "" if self._starts_at_answer else anchor + self._caps.answer_opening
            prompt = replace(prompt, answer_opening=tuple(self._special_tokens.encode(opening)))
        calls = CallParams(format, schemas, written.types, self._constrained, bool(ends_reasoning))
        params = replace(prompt.parser_params or ParserParams(), tools=calls)
        return replace(prompt, grammar=grammar, parser_params=params)

    def _protect_message(self, message: Message) -> Message:
        protect = self._protect
        calls = tuple(
            replace(call, name=protect(call.name), arguments=protect(call.arguments))
            for call in message.calls
        )
        # Hardly any template renders a speaker's name, so it goes into the text.
        speaks = message.name and (message.content or not calls)
        named = f"{message.name}: ".replace(IMAGE, "\ufffd") if speaks else ""
        content = self._special_tokens.protect(named + message.content)
        return replace(
            message, content=content, reasoning=protect(message.reasoning), calls=calls, name=""
        )

    def _protect(self, value: Any) -> Any:
        """A copy of JSON data in which no string can become a control token or an image."""
        if isinstance(value, dict):
            return {self._protect(key): self._protect(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._protect(each) for each in value]
        if isinstance(value, str):
            return self._special_tokens.protect(value.replace(IMAGE, "\ufffd"))
        return value


def _tokens_in(texts: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    """The special tokens that are spelled out in any of the texts."""
    joined = "\0".join(texts)
    return frozenset(each.token for each in tokenizer.specials if each.spelling in joined)


@functools.lru_cache(8)
def _grammar(
    format: CallFormat, functions: str, parallel: bool, lead: str, stops: tuple[str, ...]
) -> tool_grammar.CallGrammar:
    """Writes the grammar in the sandbox. It is cached, since agents repeat their tools."""
    arguments = format, functions, parallel, lead, stops
    try:
        return matcher.process.call(
            matcher.compile_seconds(functions), tool_grammar.write, *arguments
        )
    except SandboxError as failure:
        raise GrammarError(
            f"The schema of a tool cannot be enforced: {failure.reason:.400}. "
            "Correct or simplify it.",
            "tools",
        ) from None
