"""Turns messages or raw text into a prompt that fits the context."""

import bisect
import functools
import math
from dataclasses import dataclass

from localspec.backend.tokenizer import Tokenizer
from localspec.errors import ContextError, OptionError
from localspec.text import template
from localspec.text.messages import Message
from localspec.text.reasoning import Tags, find_tags
from localspec.text.specials import Markup

# No real text averages more characters a token, so anything longer is refused untokenised.
_MOST_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class EncodedPrompt:
    """`thinking` is set where the template has already opened the block that `tags` enclose."""

    tokens: list[int]
    tags: Tags | None = None
    thinking: bool = False
    stops: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


class Prompts:
    def __init__(self, tokenizer: Tokenizer, source: str | None, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        spellings = {special.spelling for special in tokenizer.specials}
        self._notices: tuple[str, ...] = ()
        if not source:
            chatml = "<|im_start|>" in spellings
            source = template.CHATML if chatml else template.TRANSCRIPT
            name = "ChatML" if chatml else "a plain User/Assistant transcript"
            self._notices = (f"This model has no chat template, so {name} is used.",)
        self._source = source
        self._tags = find_tags(source, spellings)
        self._markup = Markup(tokenizer.specials, source, tokenizer.encode)

    def tokenize(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise OptionError(f"The text must be a string, not {text!r:.60}.")
        return self._markup.encode_text(text)

    def raw(self, text: str) -> EncodedPrompt:
        if isinstance(text, str):
            self._require_room(len(text) // _MOST_CHARACTERS_A_TOKEN, "at least ")
        tokens = self._with_bos(self.tokenize(text))
        if not tokens:
            raise OptionError("The prompt is empty. Give the model some text to continue.")
        self._require_room(len(tokens))
        return EncodedPrompt(tokens)

    def chat(self, messages: list[Message], max_tokens: int | None) -> EncodedPrompt:
        """Drops the oldest turns until the reply has room. The system prompt and the last stay."""
        system = messages[:1] if messages[0].role == "system" else []
        starts = [at for at, m in enumerate(messages) if m.role == "user" and at > len(system)]
        starts.insert(0, len(system))
        characters = sum(len(message.content) for message in system + messages[starts[-1] :])
        self._require_room(characters // _MOST_CHARACTERS_A_TOKEN, "at least ")
        room = self._context - min(max_tokens or self._context, self._context // 4)

        @functools.cache
        def last(turns: int) -> tuple[str, list[int]]:
            return self._encode(system + messages[starts[-turns] :])

        def overflows(turns: int) -> bool:
            characters = sum(len(message.content) for message in messages[starts[-turns] :])
            return characters > room * _MOST_CHARACTERS_A_TOKEN or len(last(turns)[1]) > room

        # The search starts from the end, so that its work follows what fits and not the history.
        fitting, tried = 1, len(starts) if sum(len(m.content) for m in messages) < 4 * room else 2
        while fitting < len(starts) and not overflows(tried := min(tried, len(starts))):
            fitting, tried = tried, 2 * tried
        fitting += bisect.bisect_left(range(fitting + 1, min(tried, len(starts))), 1, key=overflows)
        # Several turns go at once, so that the next few prompts keep their prefix.
        together = 1 << max(0, (2 * fitting // 5).bit_length() - 1)
        dropped = math.ceil((len(starts) - fitting) / together) * together
        rendered, tokens = last(len(starts) - dropped)
        if not tokens:
            raise OptionError("The chat template made an empty prompt. Send a user message.")
        self._require_room(len(tokens))
        notices = self._notices
        if dropped:
            what = "turn was" if dropped == 1 else f"{dropped} turns were"
            notices += (f"The oldest {what} dropped to fit the context of {self._context} tokens.",)
        thinking = self._tags is not None and rendered.rstrip().endswith(self._tags.opening)
        stops = (template.TRANSCRIPT_STOP,) if self._source == template.TRANSCRIPT else ()
        return EncodedPrompt(tokens, self._tags, thinking, stops, notices)

    @functools.cached_property
    def _template(self) -> template.ChatTemplate:
        bos, eos = (
            self._tokenizer.piece(token).decode(errors="replace")
            for token in (self._tokenizer.bos, self._tokenizer.eos)
        )
        return template.ChatTemplate(self._source, bos, eos)

    def _encode(self, messages: list[Message]) -> tuple[str, list[int]]:
        protected = [Message(m.role, self._markup.protect(m.content)) for m in messages]
        rendered = self._template.render(protected)
        return rendered, self._with_bos(self._markup.encode(rendered))

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = [self._tokenizer.bos]
        return bos + tokens if self._tokenizer.wants_bos and tokens[:1] != bos else tokens

    def _require_room(self, count: int, qualifier: str = "") -> None:
        if count >= self._context:
            raise ContextError(
                f"The prompt has {qualifier}{count} tokens, and the context holds {self._context} "
                "with the reply. Shorten it, or load the model with a larger context."
            )
