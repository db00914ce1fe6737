"""A constraint that ends a model's reasoning once it has taken so many tokens."""

import codecs

import numpy as np
from numpy.typing import NDArray

from localspec.backend.interface import Ids
from localspec.backend.model.tokenizer import Tokenizer
from localspec.sampling.processor import Constraint
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.reasoning import ANSWER_CHANNELS, ReasoningTags

# The most tokens that a character may still need when the budget ends inside it.
_REST_OF_A_CHARACTER = 3


def with_thinking_budget(
    inner: Constraint | None, budget: int | None, tokenizer: Tokenizer, prompt: EncodedPrompt
) -> Constraint | None:
    if budget is None or not prompt.tags:
        return inner
    return ThinkingBudget(inner, budget, tokenizer, prompt, prompt.tags)


class ThinkingBudget:
    """Forces the closing tag after `budget` tokens of reasoning, and otherwise leaves `inner` be.

    It counts what the reader takes for reasoning: a block at the start of the reply, or, where the
    reply is made of channels, every such channel. Those share the budget, and none opens after it.
    """

    def __init__(
        self,
        inner: Constraint | None,
        budget: int,
        tokenizer: Tokenizer,
        prompt: EncodedPrompt,
        tags: ReasoningTags,
    ) -> None:
        self._inner, self._left, self._tokenizer = inner, budget, tokenizer
        # llama.cpp's parser may also take the start of a call for the end of the reasoning.
        parsed = prompt.parsed_closings
        self._closings = [tag.encode() for tag in (tags.closing, *parsed)]
        self._opening = tags.opening.encode()
        # A channel opens with a marker and a name, where a tag is a token or plain text.
        markers = (s.spelling for s in tokenizer.specials if s.spelling not in ("", tags.opening))
        self._channels = bool(parsed) and any(map(tags.opening.startswith, markers))
        turn, marker, answer = ANSWER_CHANNELS.get(tags.opening, ("", "", ""))
        # The first token by which a channel of reasoning differs from the others.
        self._shared_marker = marker.encode()
        self._barred = tokenizer.encode(tags.opening, special=True)[bool(marker)]
        # With a grammar, a call may come in place of the answer.
        ending = tags.closing if inner else tags.closing + turn + marker + answer
        self._ending = tokenizer.encode(ending, special=True)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thinking, self._may_open = prompt.thinking, self._channels or not prompt.thinking
        self._closed_once = False
        # The end of the text since the last tag, and the tokens that are still to be forced.
        self._tail, self._forced = b"", list[int]()
        self._force_if_spent()

    @property
    def free(self) -> bool:
        return not (self._forced or self._bars_channel) and (not self._inner or self._inner.free)

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        tested = np.arange(self._tokenizer.size) if ids is None else ids
        inner = self._inner if self._inner and not self._inner.free else None
        # A grammar that is inside a call lets the tag wait.
        if self._forced and (not inner or inner.allows(np.array(self._forced[:1]))[0]):
            forced: NDArray[np.bool_] = tested == self._forced[0]
            return forced
        allowed = inner.allows(ids) if inner else np.ones(len(tested), bool)
        if self._bars_channel:
            allowed = allowed & (tested != self._barred)
        return allowed

    def accept(self, token: int) -> None:
        if self._inner:
            self._inner.accept(token)
        piece = self._tokenizer.piece(token)
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._utf8.decode(piece)
        if self._thinking:
            self._read_reasoning(piece)
        elif self._may_open:
            self._read_answer(piece)
        self._force_if_spent()

    def _read_reasoning(self, piece: bytes) -> None:
        self._tail = self._tail[-max(map(len, self._closings)) :] + piece
        if any(closing in self._tail for closing in self._closings):
            self._thinking, self._closed_once, self._tail = False, True, b""
        else:
            self._left -= 1

    def _read_answer(self, piece: bytes) -> None:
        if self._channels:
            self._tail = self._tail[-len(self._opening) :] + piece
            self._thinking = self._opening in self._tail
        else:
            self._tail = (self._tail + piece).lstrip()
            self._thinking = self._tail.startswith(self._opening)
            self._may_open = not self._thinking and self._opening.startswith(self._tail)
        if self._thinking:
            self._tail = self._tail.partition(self._opening)[2]

    def _force_if_spent(self) -> None:
        inside_character = self._utf8.getstate()[0] and self._left > -_REST_OF_A_CHARACTER
        if self._thinking and self._left <= 0 and not (self._forced or inside_character):
            self._forced = self._ending

    @property
    def _bars_channel(self) -> bool:
        """Whether the next token could start another channel of reasoning, which it must not."""
        spent = self._channels and self._closed_once and self._left <= 0 and not self._thinking
        return spent and self._tail.endswith(self._shared_marker)
