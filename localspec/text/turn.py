"""One request's turn: how its prompt is written and ends, and what its reply may be."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from localspec.backend.chat.template import Rules, Template
from localspec.backend.grammars import Grammar
from localspec.backend.guarded import Failure
from localspec.backend.tokenizer import Tokenizer
from localspec.errors import GrammarError, OptionError, TemplateError
from localspec.options import RequestOptions
from localspec.text import generic, history
from localspec.text.encoded import EncodedPrompt
from localspec.text.messages import IMAGE, Message
from localspec.text.parser import Reading
from localspec.text.specials import Markup
from localspec.text.style import Style, sample_chat
from localspec.text.tightening import counted, tightened
from localspec.text.tools import offer_of


class Turn:
    """`begun` is the start of the answer, where the caller gave one."""

    def __init__(
        self, style: Style, markup: Markup, options: RequestOptions, last_role: str, begun: str
    ) -> None:
        self._style, self._markup = style, markup
        self._offer = offer = offer_of(options)
        if offer.schemas and style.absence:
            raise TemplateError(f"Tools need localspec's shim for llama.cpp. {style.absence}")
        structured = options["json_schema"] is not None or options["grammar"] is not None
        if structured and offer.schemas and not offer.forced:
            raise OptionError(
                "A reply cannot both follow json_schema or grammar and be free to call tools. "
                'Leave one out, or set tool_choice to "none" or "required".'
            )
        self._begun, self._constrained = self._protect(begun), structured or offer.forced
        self._schemas = history.with_strings(offer.schemas, self._protect)
        self._native = not offer.schemas or style.takes_tools
        # Only the template's own grammar can lead the model from one channel to the next.
        foreign = not self._native or (structured and not offer.forced)
        self._answers = bool(begun or (foreign and style.answer_opening))
        self._think = not self._answers and style.effort(options["think"])
        self._answers |= not (self._think or offer.schemas)
        self._rules = self._find_rules(last_role)

    def _render(self, messages: Sequence[Message]) -> str:
        style, schemas = self._style, self._schemas
        chat = [self._protected(message) for message in messages]
        if (schemas or any(m.calls or m.role == "tool" for m in chat)) and not style.takes_tools:
            chat, schemas = list(generic.rewritten(chat, schemas)), ()
        listed = history.as_json(history.tidied(chat, style))
        return style.template.render(listed, schemas, self._think)

    def prompt(self, chat: Sequence[Message], tokenizer: Tokenizer) -> tuple[str, EncodedPrompt]:
        """The prompt's text, and all else but its tokens."""
        style, offer, native, rules = self._style, self._offer, self._native, self._rules
        rendered = self._render(chat)
        ending, thinking = self._ending(rendered, rules.lead if rules and native else "")
        # Given the tags, a grammar would let the model open another block.
        settled = self._constrained or self._begun or (self._answers and style.answer_opening)
        tags = style.tags if self._think or not settled else None
        stops = tuple(rules.stops) if rules else ()
        parsed = rules and (offer.schemas or (style.answer_opening and not self._answers))
        shown = [*stops, *((tags.opening, tags.closing) if tags else ())]
        shown += (*rules.preserved, *_literals(rules.grammar)) if rules and parsed else ()
        joined = "\0".join(shown)
        preserved = frozenset(s.token for s in tokenizer.specials if s.spelling in joined)
        prompt = EncodedPrompt([], tags, thinking, stops, preserved=preserved)
        if rules and parsed:
            lead = rules.lead + (ending if native else "") + self._begun
            functions = (tool["function"] for tool in offer.allowed)
            schemas = {each["name"]: json.dumps(each["parameters"]) for each in functions}
            prompt = replace(prompt, reading=Reading(rules, self._markup.runs(lead), schemas))
            if offer.schemas:
                grammar = replace(self._grammar(rules, lead), preserved=preserved)
                prompt = replace(prompt, grammar=grammar)
        return rendered + ending + self._begun, prompt

    def _find_rules(self, last_role: str) -> Rules | None:
        style, offer, native = self._style, self._offer, self._native
        if not (style.rules and isinstance(style.template, Template)) and native:
            return None
        template = style.template if native else generic.template()
        assert isinstance(template, Template)
        chat = sample_chat(last_role if offer.schemas else "user")
        choice = "required" if offer.forced and native else "auto"
        try:
            return template.rules(chat, offer.allowed, self._think, choice, offer.parallel)
        except Failure as failure:
            if not offer.schemas:
                raise
            raise GrammarError(
                f"The tools' schemas cannot be enforced: {failure.reason:.400}. "
                "Correct or simplify them."
            ) from None

    def _ending(self, rendered: str, lead: str) -> tuple[str, bool]:
        """What opens or closes the reasoning, and whether the reply then starts inside it."""
        style, tags = self._style, self._style.tags
        if self._answers and style.answer_opening:
            return style.answer_opening, False
        if not tags:
            return "", False
        after = lead.rpartition(tags.opening)[2] if tags.opening in lead else tags.closing
        opened = rendered.rstrip().endswith(tags.opening) or tags.closing not in after
        gap = "\n" if tags.closing == "</think>" else ""
        if self._think:
            opens = not opened and self._offer.forced and style.answer_opening
            return (tags.opening, True) if opens else ("", opened)
        if opened:
            return f"{gap}{tags.closing}{gap}{gap}", False
        if style.switches_thinking or rendered.rstrip().endswith(tags.closing):
            return "", False
        return f"{tags.opening}{gap}{gap}{tags.closing}{gap}{gap}", False

    def _grammar(self, rules: Rules, lead: str) -> Grammar:
        offer, text, triggers, calls = self._offer, rules.grammar, rules.triggers, rules.call_rules
        if not self._native:
            text = generic.grammar(text, len(offer.allowed), offer.parallel)
            triggers, calls = (generic.OPENING,), [generic.CALLS]
        text = counted(tightened(text, offer.allowed), offer.parallel)
        defined = set(re.findall(r"(?m)^(\S+) ::=", text))
        if offer.forced and (root := " | ".join(rule for rule in calls if rule in defined)):
            # llama.cpp's own root lets the model write prose first, without end.
            reasons = self._style.tags and not self._style.answer_opening
            root = rf'"\n"{{0,2}} ({root})' if reasons else root
            return Grammar(re.sub(r"(?m)^root ::=.*", lambda _: f"root ::= {root}", text))
        if triggers:
            return Grammar(text, trigger_patterns=triggers)
        return Grammar(text, after=tuple(self._markup.encode(lead)))

    def _protected(self, message: Message) -> Message:
        protect = self._protect
        calls = tuple(
            replace(c, name=protect(c.name), arguments=history.with_strings(c.arguments, protect))
            for c in message.calls
        )
        content, reasoning = self._markup.protect(message.content), protect(message.reasoning)
        return replace(message, content=content, reasoning=reasoning, calls=calls)

    def _protect(self, text: str) -> str:
        return self._markup.protect(text.replace(IMAGE, "\ufffd"))


def _literals(grammar: str) -> list[str]:
    """Of those outside tools' own rules. Gemma 4's quotation mark is a token, and only there."""
    own = (line for line in grammar.split("\n") if not line.startswith("tool-"))
    return [found.replace('\\"', '"') for found in re.findall(r'"(<\S+>)"', "\n".join(own))]
