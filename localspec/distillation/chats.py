"""Decides each token of the chats that the target writes: a prompt of its own, and its reply."""

import random
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

from localspec.backend.interface import Row, shared_length
from localspec.backend.model.tokenizer import Tokenizer
from localspec.distillation.dataset import Part
from localspec.distillation.openings import opening
from localspec.options import request_options
from localspec.sampling.sampler import Sampler
from localspec.text.input.messages import Message
from localspec.text.input.processor import InputProcessor

# Many short chats teach more than a few long ones.
MAX_PROMPT, MAX_REPLY = 128, 256
_PROMPT_TEMPERATURE, _REPLY_TEMPERATURES = 1.0, (0.3, 0.8)
# Prompts that begin with the same so many tokens, in any order, are near-copies.
_COMPARED = 16
# Tokenizers give their commonest words the lowest ids.
_COMMON_TOKENS = 30_000

Tokens = Generator[tuple[int, Part], Row, None]
"""Yields each token of a chat, and is sent the logits that follow it."""


@dataclass(frozen=True)
class _Turn:
    """The template's tokens before a user's first message, and between that and the reply."""

    before: list[int]
    after: list[int]


class ChatWriter:
    """Makes the chats of one model. It answers no prompt that is like one of the `earlier` ones."""

    def __init__(
        self,
        prompts: InputProcessor,
        tokenizer: Tokenizer,
        generator: random.Random,
        earlier: Iterable[Sequence[int]],
    ) -> None:
        self._prompts, self._tokenizer, self._random = prompts, tokenizer, generator
        self._seen = {frozenset(prompt[:_COMPARED]) for prompt in earlier}
        # A reply is cut long before its reasoning would end, so half of them go without.
        modes = (True, False) if "thinking" in prompts.capabilities else (None,)
        self._turns = [self._turn(think) for think in modes]
        self._controls = {each.token for each in tokenizer.specials if each.control}
        pieces = map(tokenizer.piece, range(min(tokenizer.size, _COMMON_TOKENS)))
        words = [piece[1:].decode() for piece in pieces if re.fullmatch(rb" [a-z]{5,}", piece)]
        self._words = words or [str(number) for number in range(1000)]
        around = max(len(turn.before) + len(turn.after) for turn in self._turns)
        self.max_length = around + MAX_PROMPT + MAX_REPLY

    def own_chat(self) -> Tokens:
        turn = self._random.choice(self._turns)
        prompt = self._prompts.tokenize(opening(self._random, self._words))[:MAX_PROMPT]
        for token in turn.before:
            yield token, Part.TEMPLATE
        for token in prompt:
            logits = yield token, Part.PROMPT
        sampler, ends = self._sampler(_PROMPT_TEMPERATURE), self._tokenizer.end_tokens
        while len(prompt) < MAX_PROMPT:
            if (token := sampler.draw(logits)) in ends or token in self._controls:
                break
            sampler.accept(token)
            prompt.append(token)
            logits = yield token, Part.PROMPT
        if (key := frozenset(prompt[:_COMPARED])) in self._seen:
            return
        self._seen.add(key)
        for token in turn.after:
            logits = yield token, Part.TEMPLATE
        yield from self._reply(logits)

    def given_chat(self, tokens: Sequence[int]) -> Tokens:
        """A reply to a prompt that is in the template already."""
        start = shared_length(self._turns[0].before, tokens)
        for index, token in enumerate(tokens):
            logits = yield token, Part.TEMPLATE if index < start else Part.PROMPT
        yield from self._reply(logits)

    def _reply(self, logits: Row) -> Tokens:
        sampler = self._sampler(self._random.choice(_REPLY_TEMPERATURES))
        for _ in range(MAX_REPLY):
            if (token := sampler.draw(logits)) in self._tokenizer.end_tokens:
                return
            sampler.accept(token)
            logits = yield token, Part.REPLY

    def _sampler(self, temperature: float) -> Sampler:
        options = request_options(
            {"temperature": temperature, "seed": self._random.getrandbits(63)}
        )
        return Sampler(options, self._tokenizer.size, suppressed=self._tokenizer.suppressed)

    def _turn(self, think: bool | None) -> _Turn:
        """The template is what the prompts of two unlike messages have in common."""
        options = request_options({"think": think})
        one, other = (self._prompts.chat([Message("user", t)], None, options).tokens for t in "X7")
        after = shared_length(one[::-1], other[::-1])
        return _Turn(one[: shared_length(one, other)], one[len(one) - after :])
