"""One request's turn: how its prompt is written and ends, and what its reply may be."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace

from localspec.backend.chat.template import ReplyRules, Template
from localspec.backend.grammar import matcher
from localspec.backend.grammar.definition import Grammar
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.sandbox import SandboxError
from localspec.errors import GrammarError
from localspec.options import RequestOptions
from localspec.text.input import generic_tools, history
from localspec.text.input.messages import IMAGE, Message
from localspec.text.input.placeholders import NumberPlaceholders
from localspec.text.input.special_tokens import SpecialTokens
from localspec.text.input.template_caps import TemplateCaps, sample_chat
from localspec.text.input.variables import variables_of
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.parser import OfferedTools, ParserParams
from localspec.text.output.prose import NoRules
from localspec.text.tools import tool_grammar
from localspec.text.tools.call_format import SPACE, CallFormat, escaped, trigger_patterns
from localspec.text.tools.tool_set import tool_set_of


class ChatParams:
    """`begun` is the start of the answer, where the caller gave one."""

    def __init__(
        self,
        caps: TemplateCaps,
        special_tokens: SpecialTokens,
        options: RequestOptions,
        last_role: str,
        begun: str,
    ) -> None:
        self._caps, self._special_tokens = caps, special_tokens
        self._tool_set = tool_set = tool_set_of(options)
        structured = options["json_schema"] is not None or options["grammar"] is not None
        self._begun, self._constrained = self._protect(begun), structured or tool_set.forced
        self._schemas = history.with_strings(tool_set.schemas, self._protect)
        think, variables = variables_of(options)
        self._variables = history.with_strings(variables, self._protect)
        shown = caps.shown(self._schemas) if tool_set.schemas else None
        self._native, self._schemas = not tool_set.schemas or bool(shown), shown or self._schemas
        # Only the template's own format of calls can lead the model from one channel to the next.
        foreign = not self._native or (structured and not tool_set.schemas)
        self._answers = bool(begun or (foreign and caps.answer_opening))
        self._think = not self._answers and caps.effort(think, self._variables)
        self._answers |= not (self._think or tool_set.schemas)
        self._rules = self._find_rules(last_role)

    def prompt(self, chat: Sequence[Message], tokenizer: Tokenizer) -> tuple[str, EncodedPrompt]:
        """The prompt's text, and all else but its tokens."""
        caps, rules = self._caps, self._rules
        rendered = self._render(chat)
        ending, thinking = self._ending(rendered, rules.lead if rules else "")
        # Given the tags, a grammar would let the model open another block.
        settled = self._constrained or self._begun or (self._answers and caps.answer_opening)
        tags = caps.tags if self._think or not settled else None
        prompt = EncodedPrompt([], tags, thinking, tuple(rules.stops) if rules else ())
        shown = [*prompt.stops, *((tags.opening, tags.closing) if tags else ())]
        format = self._format
        in_channels = bool(caps.answer_opening) and not self._answers
        if rules and (in_channels or self._opener):
            lead = rules.lead + ending + self._begun
            shown += rules.preserved
            headers = [format.anchor, *format.triggers] if format else []
            markup = " ".join([*shown, lead, caps.answer_opening, *headers])
            split = caps.tags if rules.closings else None
            params = ParserParams(
                rules, self._special_tokens.runs(lead), markup, split, thinking and bool(split)
            )
            prompt = replace(prompt, parser_params=params)
        joined = "\0".join([*shown, *(format.texts if format else ())])
        preserved = frozenset(s.token for s in tokenizer.specials if s.spelling in joined)
        prompt = replace(prompt, preserved=preserved)
        if format:
            prompt = self._with_tools(prompt, format, ending, tokenizer)
        return rendered + ending + self._begun, prompt

    @property
    def _format(self) -> CallFormat | None:
        if not self._tool_set.schemas:
            return None
        return self._caps.call_format if self._native else generic_tools.FORMAT

    @property
    def _opener(self) -> str:
        """The start of a call, if the model may write it without closing its reasoning."""
        if not (self._rules and self._format and self._native) or self._constrained:
            return ""
        return next((each for each in self._format.triggers if each in self._rules.closings), "")

    def _render(self, messages: Sequence[Message]) -> str:
        caps, schemas = self._caps, self._schemas
        chat = [self._protected(message) for message in messages]
        has_calls = any(message.calls or message.role == "tool" for message in chat)
        if not self._native or (has_calls and not caps.call_format):
            chat, schemas = list(generic_tools.rewritten(chat, schemas)), ()
        stand_ins = NumberPlaceholders()
        for at, message in enumerate(chat):
            if message.calls and caps.call_format:
                nulls = caps.call_format.syntax.kind == "gemma"
                calls = (
                    replace(c, arguments=stand_ins.hide(c.arguments, True, nulls))
                    for c in message.calls
                )
                chat[at] = replace(message, calls=tuple(calls))
        listed, tools = (
            history.as_json(history.normalize_messages(chat, caps)),
            stand_ins.hide(schemas),
        )
        return stand_ins.restore(
            caps.template.render(listed, tools, self._think, variables=self._variables)
        )

    def _find_rules(self, last_role: str) -> ReplyRules | None:
        caps = self._caps
        if not (caps.rules and isinstance(caps.template, Template)):
            return None
        chat = sample_chat(last_role if self._tool_set.schemas and self._native else "user")
        return caps.template.rules(chat, self._think, self._variables)

    def _ending(self, rendered: str, lead: str) -> tuple[str, bool]:
        """What opens or closes the reasoning, and whether the reply then starts inside it."""
        caps, tags = self._caps, self._caps.tags
        if self._answers and caps.answer_opening:
            return caps.answer_opening, False
        if not tags:
            return "", False
        after = lead.rpartition(tags.opening)[2] if tags.opening in lead else tags.closing
        opened = rendered.rstrip().endswith(tags.opening) or tags.closing not in after
        gap = "\n" if tags.closing == "</think>" else ""
        if self._think:
            opens = not opened and self._constrained and caps.answer_opening
            return (tags.opening, True) if opens else ("", opened)
        if opened:
            return f"{gap}{tags.closing}{gap}{gap}", False
        if caps.switches_thinking or rendered.rstrip().endswith(tags.closing):
            return "", False
        return f"{tags.opening}{gap}{gap}{tags.closing}{gap}{gap}", False

    def _with_tools(
        self, prompt: EncodedPrompt, format: CallFormat, ending: str, tokenizer: Tokenizer
    ) -> EncodedPrompt:
        """Adds the grammar of the calls, and how to read them."""
        tool_set, params = self._tool_set, prompt.parser_params or ParserParams(NoRules())
        # After a channel of reasoning, the model starts another message.
        anchor = format.anchor if ending and not self._answers else ""
        lead = ""
        if self._constrained and self._native and self._caps.answer_opening:
            lead = escaped(anchor) + SPACE
        elif tool_set.forced and (prompt.tags or not format.exact):
            lead = r"[ \n]{0,2}"
        functions = [tool["function"] for tool in tool_set.allowed]
        written = _grammar(format, json.dumps(functions), tool_set.parallel, lead, prompt.stops)
        schemas = {each["name"]: json.dumps(each["parameters"]) for each in functions}
        marks = "\0".join([*format.texts, *prompt.stops])
        grammar = Grammar(
            written.text,
            "calls",
            preserved=frozenset(s.token for s in tokenizer.specials if s.spelling in marks),
            delimiter=format.syntax.delimiter_token,
            ends_reasoning=self._opener,
        )
        if not self._constrained:
            tokens = (format.trigger_token,) if format.trigger_token >= 0 else ()
            patterns = trigger_patterns(format, list(schemas))
            grammar = replace(grammar, trigger_tokens=tokens, trigger_patterns=patterns)
        elif not tool_set.forced:
            opening = "" if self._answers else anchor + self._caps.answer_opening
            prompt = replace(prompt, answer_opening=tuple(self._special_tokens.encode(opening)))
        tools = OfferedTools(format, schemas, written.types, self._constrained, bool(self._opener))
        return replace(prompt, grammar=grammar, parser_params=replace(params, tools=tools))

    def _protected(self, message: Message) -> Message:
        protect = self._protect
        calls = tuple(
            replace(c, name=protect(c.name), arguments=history.with_strings(c.arguments, protect))
            for c in message.calls
        )
        # Hardly any template shows a speaker's name.
        speaks = message.name and (message.content or not calls)
        named = f"{message.name}: ".replace(IMAGE, "\ufffd") if speaks else ""
        content = self._special_tokens.protect(named + message.content)
        return replace(
            message, content=content, reasoning=protect(message.reasoning), calls=calls, name=""
        )

    def _protect(self, text: str) -> str:
        return self._special_tokens.protect(text.replace(IMAGE, "\ufffd"))


@functools.lru_cache(8)
def _grammar(
    format: CallFormat, functions: str, parallel: bool, lead: str, stops: tuple[str, ...]
) -> tool_grammar.CallGrammar:
    """An agent offers the same tools at every turn."""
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
