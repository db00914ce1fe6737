"""Finds the tokens that a grammar allows next.

Both llama.cpp and llguidance crash on some grammars and never finish others, and neither can be
interrupted. So they run in one sandbox, which all matchers share. If one grammar ends the child,
the other matchers replay their tokens in the next one.
"""

import collections
import itertools
import weakref

import numpy as np
from numpy.typing import NDArray

from localspec.backend import sandbox
from localspec.backend.grammar import child
from localspec.backend.grammar.definition import Grammar
from localspec.backend.grammar.vocabulary_copy import TokenPieces
from localspec.backend.interface import Ids
from localspec.backend.model.tokenizer import Tokenizer
from localspec.errors import GrammarError

VOCABULARY_SECONDS, COMPILE_SECONDS, TOKEN_SECONDS = 60.0, 5.0, 2.0
# Each kind in words, and the option that gives it.
_NAMES = {
    "gbnf": ("grammar", "grammar"),
    "schema": ("JSON schema", "json_schema"),
    "calls": ("schema of a tool", "tools"),
}
process = sandbox.Sandbox()
_keys = itertools.count()
_dropped = collections.deque[int]()
_vocabulary_keys = weakref.WeakKeyDictionary[Tokenizer, int]()


def compile_seconds(tools: str) -> float:
    """The time limit for the text of some tools or of their grammar. An agent may have hundreds."""
    return COMPILE_SECONDS * min(1 + len(tools) / 100_000, 6)


class GrammarMatcher:
    """One reply's position in a grammar. A grammar for calls first matches the text `lead`.

    `allows` changes no state, so there is nothing to roll back after a rejected draft token.
    """

    free = False

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, lead: str = "") -> None:
        self._grammar, self._tokenizer, self._lead = grammar, tokenizer, lead
        self._key, self._tokens, self._sent = next(_keys), list[int](), 0
        self._generation: object = object()  # This is no child, so the first call starts it.
        weakref.finalize(self, _dropped.append, self._key)
        self.allows(np.zeros(0, np.intp))

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        """Which of `ids` may come next, or with None which tokens of the whole vocabulary."""
        tested = None if ids is None else ids.astype(np.int32).tobytes()
        try:
            with process.lock:
                if process.generation is not self._generation:
                    self._start()
                accepted, self._sent = self._tokens[self._sent :], len(self._tokens)
                mask = process.call(TOKEN_SECONDS, child.allows, self._key, accepted, tested)
        except sandbox.SandboxError as failure:
            what, option = _NAMES[self._grammar.kind]
            raise GrammarError(
                f"The {what} cannot be enforced: {failure.reason:.400}. Correct or simplify it.",
                option,
            ) from None
        return np.frombuffer(mask, bool)

    def accept(self, token: int) -> None:
        if token not in self._tokenizer.end_tokens:
            self._tokens.append(token)

    def _start(self) -> None:
        grammar, vocabulary = self._grammar, _vocabulary_keys.setdefault(self._tokenizer, self._key)
        dropped = [_dropped.popleft() for _ in range(len(_dropped))]
        while not process.call(VOCABULARY_SECONDS, child.prepare, vocabulary, grammar, dropped):
            pieces = TokenPieces.of(self._tokenizer)
            process.call(VOCABULARY_SECONDS, child.add_vocabulary, vocabulary, pieces)
        seconds = compile_seconds(grammar.text) if grammar.kind == "calls" else COMPILE_SECONDS
        process.call(seconds, child.start, self._key, vocabulary, grammar, self._lead, self._tokens)
        self._generation, self._sent = process.generation, len(self._tokens)
