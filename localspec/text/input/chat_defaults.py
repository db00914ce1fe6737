"""What a model brings to every chat besides its file, as one of Ollama's does."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from localspec.backend.model.tokenizer import Tokenizer
from localspec.options import RequestOptions, request_options
from localspec.text.input.messages import Message
from localspec.text.input.processor import InputProcessor
from localspec.text.output.encoded import EncodedPrompt

_TOOLS_NOTICE = "Chats with tools use the template in the model's file, and not Ollama's."


@dataclass(frozen=True)
class ChatDefaults:
    """`system` is for a chat that has none, and `messages` go before the first turn of any.

    `template` is in Jinja, and knows nothing of tools. A request's options win over `options`.
    """

    system: str = ""
    messages: tuple[Message, ...] = ()
    template: str | None = None
    options: RequestOptions = field(default_factory=RequestOptions)


class InputProcessorWithDefaults(InputProcessor):
    """`options` are those of the defaults, less the stop strings that spell a control token.

    Those end the model's turn, as its end token does, whatever stops a request has.
    """

    def __init__(
        self, tokenizer: Tokenizer, source: str | None, context: int, defaults: ChatDefaults
    ) -> None:
        super().__init__(tokenizer, source or defaults.template, context)
        self._defaults, self._told_of_tools = defaults, False
        self._without_tools = (
            InputProcessor(tokenizer, defaults.template, context)
            if source and defaults.template
            else None
        )
        ends = {tokenizer.piece(token).decode(errors="replace") for token in tokenizer.end_tokens}
        stops = [stop for stop in defaults.options.get("stop") or () if stop not in ends]
        spelled = [
            special
            for special in tokenizer.specials
            if special.control and any(special.spelling in stop for stop in stops)
        ]
        self._turn_tokens = frozenset(special.token for special in spelled)
        self._turn_ends = tuple(stop for stop in stops if any(s.spelling in stop for s in spelled))
        self.options = defaults.options.copy()
        if "stop" in self.options:
            self.options["stop"] = [stop for stop in stops if stop not in self._turn_ends]

    def raw(self, prompt: str | Sequence[int], special: bool = False) -> EncodedPrompt:
        return self._with_turn_ends(super().raw(prompt, special))

    def chat(
        self, messages: list[Message], max_tokens: int | None, options: RequestOptions | None = None
    ) -> EncodedPrompt:
        defaults, options = self._defaults, options or request_options({})
        count = next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
        system = messages[:count] or [Message("system", defaults.system)] * bool(defaults.system)
        chat = [*system, *defaults.messages, *messages[count:]]
        has_tools = options["tools"] or any(m.calls or m.role == "tool" for m in chat)
        if (other := self._without_tools) and not has_tools:
            other.context, other.advice, other.images = self.context, self.advice, self.images
            prompt = other.chat(chat, max_tokens, options)
        else:
            prompt = super().chat(chat, max_tokens, options)
            if other and not self._told_of_tools:
                self._told_of_tools = True
                prompt = replace(prompt, notices=(*prompt.notices, _TOOLS_NOTICE))
        # The caller counts its own messages.
        added = len(list(itertools.dropwhile(lambda m: m.role == "system", defaults.messages)))
        return self._with_turn_ends(replace(prompt, dropped=max(0, prompt.dropped - added)))

    def _with_turn_ends(self, prompt: EncodedPrompt) -> EncodedPrompt:
        stops, preserved = prompt.stops + self._turn_ends, prompt.preserved | self._turn_tokens
        return replace(prompt, stops=stops, preserved=preserved)
