"""Applies a model's own system prompt, messages, template and options, as Ollama's models have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from localspec.backend.model.tokenizer import Tokenizer
from localspec.options import RequestOptions, request_options
from localspec.text.input.messages import Message, count_leading_system
from localspec.text.input.processor import InputProcessor
from localspec.text.output.encoded import EncodedPrompt

_TOOLS_NOTICE = "Chats with tools use the template in the model's file, and not Ollama's."


@dataclass(frozen=True)
class ChatDefaults:
    """The defaults that a model gives every chat.

    `system` is for a chat that has none, and `messages` go before the first turn. `template` is in
    Jinja, and does not support tools. A request's options override `options`.
    """

    system: str = ""
    messages: tuple[Message, ...] = ()
    template: str | None = None
    options: RequestOptions = field(default_factory=RequestOptions)


class InputProcessorWithDefaults(InputProcessor):
    """An `InputProcessor` that applies a model's `ChatDefaults`.

    A default stop string that contains a control token ends the model's turn as an end token does,
    whatever stops the request has. `options` are the default options without those stops.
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
        count = count_leading_system(messages)
        system = messages[:count]
        if defaults.system and not system:
            system = [Message("system", defaults.system)]
        chat = [*system, *defaults.messages, *messages[count:]]
        has_tools = options["tools"] or any(message.uses_tools for message in chat)
        if (other := self._without_tools) and not has_tools:
            other.context, other.advice, other.images = self.context, self.advice, self.images
            other.needs_checkpoints = self.needs_checkpoints
            prompt = other.chat(chat, max_tokens, options)
        else:
            prompt = super().chat(chat, max_tokens, options)
            if other and not self._told_of_tools:
                self._told_of_tools = True
                prompt = replace(prompt, notices=(*prompt.notices, _TOOLS_NOTICE))
        # `dropped` must count only the caller's own messages.
        added = len(defaults.messages) - count_leading_system(defaults.messages)
        return self._with_turn_ends(replace(prompt, dropped=max(0, prompt.dropped - added)))

    def _with_turn_ends(self, prompt: EncodedPrompt) -> EncodedPrompt:
        stops, preserved = prompt.stops + self._turn_ends, prompt.preserved | self._turn_tokens
        return replace(prompt, stops=stops, preserved=preserved)
