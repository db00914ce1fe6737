"""The guarded process's side of a `Matcher`: llama.cpp's grammar sampler, and llguidance."""

import codecs
import contextlib
import ctypes
import functools
import os
import re
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend import guarded, native
from localspec.backend.binding import llama_cpp
from localspec.backend.grammars import Grammar
from localspec.backend.tokenizer import Tokenizer

Mask = NDArray[np.bool_]
Source = tuple[str, int]
"""A model's file, and its date."""

# Bounded, because a model that may write white space for ever sometimes does.
_WHITE_SPACE = r"( |\n[ \t]{0,20})"
# llama.cpp reads a larger upper bound as none.
_MOST_REPEATS = 2000
_CANDIDATE = np.dtype(llama_cpp.llama_token_data)


class _Vocabulary:
    def __init__(self, path: str) -> None:
        native.start()
        params, no_devices = llama_cpp.llama_model_default_params(), ctypes.c_void_p()
        params.vocab_only, params.devices = True, ctypes.addressof(no_devices)
        if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(path), params)):
            raise ValueError(f"the vocabulary of {path} cannot be read again")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        self.handle = llama_cpp.llama_model_get_vocab(model)
        self.tokenizer = Tokenizer(self.handle, Path(path))
        self._ragged = np.full(self.tokenizer.size, -1, np.int8)

    @functools.cached_property
    def for_llguidance(self) -> Any:
        from llguidance.llamacpp import lltokenizer_from_vocab

        warnings.simplefilter("ignore", DeprecationWarning)
        return lltokenizer_from_vocab(self.handle, eos_token=sorted(self.tokenizer.end_tokens))

    def ragged(self, ids: NDArray[np.int32]) -> Mask:
        """Which tokens are not whole characters, or hold a NUL."""
        for token in ids[self._ragged[ids] < 0].tolist():
            self._ragged[token] = _unfinished(self.tokenizer.piece(token)) != b""
        return self._ragged[ids] > 0


def _unfinished(data: bytes) -> bytes | None:
    """The start of a character at its end. None where llama.cpp would misread it as other text."""
    try:
        _, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    # Python waits for the third byte before it refuses a surrogate.
    return None if b"\0" in data or b"\xed\xa0" <= data[used:] < b"\xee" else data[used:]


class _Gbnf:
    def __init__(self, vocabulary: _Vocabulary, grammar: Grammar, lead: str) -> None:
        # llama.cpp takes an empty text for a grammar that allows all.
        text, root = grammar.text + "\n", "root"
        if lead:
            root, spelled = "localspec-led", "".join(f"\\U{ord(c):08x}" for c in lead)
            text = f'{root} ::= "{spelled}" root\n{text}'
        with native.logged() as log:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.handle, text.replace("\0", r"\x00").encode(), root.encode()
            )
        if not self._sampler:
            stated = re.search(r"error parsing grammar: (.*)", guarded.printed())
            raise ValueError(stated[1] if stated else "".join(log[:1]) or "it is empty")
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)
        self._vocabulary, self._begun = vocabulary, b""
        # llama.cpp lets a control token pass as its spelling, which the reply does not show.
        tokenizer = vocabulary.tokenizer
        named = set(re.findall(r"<[^<>\s]*>", text))
        ranges = re.findall(r"(\d+)(?:-(\d+))?", " ".join(re.findall(r"(?<!!)<\[(.*?)\]>", text)))
        spans = {range(int(low), int(high or low) + 1) for low, high in ranges}
        self._hidden = np.zeros(tokenizer.size, bool)
        for special in tokenizer.specials:
            wanted = special.spelling in named or any(special.token in span for span in spans)
            self._hidden[special.token] = special.control and not wanted
        self._hidden[[*grammar.preserved, *tokenizer.end_tokens]] = False

    def allows(self, ids: NDArray[np.int32]) -> Mask:
        tokenizer = self._vocabulary.tokenizer
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"] = ids
        data = ctypes.cast(candidates.ctypes.data, llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(ids), -1, False)
        llama_cpp.llama_sampler_apply(self._sampler, array)
        allowed: Mask = (candidates["logit"] == 0) & ~self._hidden[ids]
        doubtful = allowed.nonzero()[0]
        if not self._begun:
            doubtful = doubtful[self._vocabulary.ragged(ids[doubtful])]
        for at in doubtful.tolist():
            allowed[at] = _unfinished(self._begun + tokenizer.piece(int(ids[at]))) is not None
        return allowed

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)
        self._begun = _unfinished(self._begun + self._vocabulary.tokenizer.piece(token)) or b""


class _Guided:
    def __init__(self, vocabulary: _Vocabulary, grammar: Grammar) -> None:
        import llguidance

        if grammar.kind == "schema":
            compiled = llguidance.LLMatcher.grammar_from_json_schema(
                grammar.text, overrides={"whitespace_pattern": _WHITE_SPACE, "lenient": False}
            )
        else:
            compiled = llguidance.grammar_from("gbnf", grammar.text)
        self._vocabulary, self._bits = vocabulary, b""
        self._matcher = llguidance.LLMatcher(vocabulary.for_llguidance, compiled, log_level=0)
        self.allows(np.zeros(0, np.int32))

    def allows(self, ids: NDArray[np.int32]) -> Mask:
        self._bits = self._bits or self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # What follows the reason is the parser's state, and the grammar itself.
            raise ValueError(self._matcher.get_error().partition("<state>")[0])
        return np.asarray(np.frombuffer(self._bits, np.uint8)[ids >> 3] >> (ids & 7) & 1, bool)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._bits = b""


_vocabulary = functools.lru_cache(2)(lambda source: _Vocabulary(source[0]))
_matchers: dict[int, tuple[_Gbnf | _Guided, int]] = {}


def prepare(source: Source, kind: str, dropped: Iterable[int]) -> int:
    """Does what takes long whatever the grammar. Gives the size of the vocabulary."""
    for key in dropped:
        _matchers.pop(key, None)
    vocabulary = _vocabulary(source)
    if kind == "schema":
        _ = vocabulary.for_llguidance
    return vocabulary.tokenizer.size


def start(key: int, source: Source, grammar: Grammar, lead: str, tokens: list[int]) -> None:
    vocabulary = _vocabulary(source)
    matcher = _compile(vocabulary, grammar, lead)
    for token in tokens:
        matcher.accept(token)
    _matchers[key] = matcher, vocabulary.tokenizer.size


def allows(key: int, accepted: list[int], ids: bytes | None) -> bytes:
    """Moves on past the `accepted` tokens, then tests `ids`, or else all."""
    matcher, size = _matchers[key]
    for token in accepted:
        matcher.accept(token)
    tested = np.arange(size, dtype=np.int32) if ids is None else np.frombuffer(ids, np.int32)
    return matcher.allows(tested).tobytes()


def _compile(vocabulary: _Vocabulary, grammar: Grammar, lead: str) -> _Gbnf | _Guided:
    """llguidance takes what llama.cpp cannot: Lark, left recursion and long repetitions."""
    if grammar.kind == "schema":
        return _Guided(vocabulary, grammar)
    plain = grammar == Grammar(grammar.text)
    bounds = re.findall(r"\{\s*\d+\s*,\s*(\d{4,9})\s*\}", grammar.text)
    if plain and any(int(bound) > _MOST_REPEATS for bound in bounds):
        with contextlib.suppress(ValueError):
            return _Guided(vocabulary, grammar)
    try:
        return _Gbnf(vocabulary, grammar, lead)
    except ValueError as refusal:
        if not plain:
            raise
        try:
            return _Guided(vocabulary, grammar)
        except ValueError as error:
            raise refusal if "::=" in grammar.text else error from None
