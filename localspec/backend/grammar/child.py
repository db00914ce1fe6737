"""The sandboxed side of a `GrammarMatcher`: llama.cpp's grammar sampler, and llguidance."""

import contextlib
import ctypes
import json
import re
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from localspec.backend import sandbox
from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.grammar.definition import Grammar
from localspec.backend.grammar.vocabulary_copy import TokenPieces, VocabularyCopy, utf8_remainder

Mask = NDArray[np.bool_]

# Bounded, because a model that may write white space for ever sometimes does.
_JSON_OPTIONS = {
    "whitespace_pattern": r"( |\n[ \t]{0,20})",
    "lenient": False,
    "json_allow_general_unicode_escapes": True,
}
# llama.cpp reads a larger upper bound as none.
_MAX_REPEATS = 2000
_GBNF_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|#[^\r\n]*', re.DOTALL)
_MAX_VOCABULARIES = 2
_CANDIDATE = np.dtype(llama_cpp.llama_token_data)


class GbnfBackend:
    """A matcher on llama.cpp's grammar sampler, for GBNF."""

    def __init__(self, vocabulary: VocabularyCopy, grammar: Grammar) -> None:
        text = grammar.text + "\n"
        handle, missing = vocabulary.for_llama_cpp
        with native.logged() as log:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                handle, text.replace("\0", r"\x00").encode(), b"root"
            )
        if not self._sampler:
            stated = re.search(r"error parsing grammar: (.*)", sandbox.printed())
            raise ValueError(stated[1] if stated else "".join(log[:1]))
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)
        self._vocabulary, self._partial_char = vocabulary, b""
        # llama.cpp lets a control token pass as its spelling, which the reply does not show.
        named = set(re.findall(r"<[^<>\s]*>", text))
        ranges = re.findall(r"(\d+)(?:-(\d+))?", " ".join(re.findall(r"(?<!!)<\[(.*?)\]>", text)))
        spans = {range(int(low), int(high or low) + 1) for low, high in ranges}
        self._banned = np.zeros(vocabulary.size, bool)
        for special in vocabulary.specials:
            wanted = special.spelling in named or any(special.token in span for span in spans)
            self._banned[special.token] = special.control and not wanted
        self._banned[missing] = True
        self._banned[list(vocabulary.end_tokens)] = False

    def allows(self, ids: NDArray[np.int32]) -> Mask:
        pieces, ends = self._vocabulary.pieces, sorted(self._vocabulary.end_tokens)
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"] = ids
        candidates["id"][np.isin(ids, ends)] = ends[:1]  # The copy may know only this one.
        data = ctypes.cast(candidates.ctypes.data, llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(ids), -1, False)
        llama_cpp.llama_sampler_apply(self._sampler, array)
        allowed: Mask = (candidates["logit"] == 0) & ~self._banned[ids]
        doubtful = allowed.nonzero()[0]
        if not self._partial_char:
            doubtful = doubtful[self._vocabulary.is_partial_utf8(ids[doubtful])]
        for at in doubtful.tolist():
            allowed[at] = utf8_remainder(self._partial_char + pieces[ids[at]]) is not None
        return allowed

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)
        self._partial_char = (
            utf8_remainder(self._partial_char + self._vocabulary.pieces[token]) or b""
        )


class LLGuidanceBackend:
    """A matcher on llguidance, for JSON schemas, tool calls and Lark."""

    def __init__(self, vocabulary: VocabularyCopy, grammar: Grammar, lead: str = "") -> None:
        import llguidance

        if grammar.kind == "schema":
            schema = json.loads(grammar.text)
            schema["x-guidance"] = schema.get("x-guidance", {}) | _JSON_OPTIONS
            lark = f"start: %json {json.dumps(schema)}"
        elif grammar.kind == "calls":
            lark = f"start: {json.dumps(lead, ensure_ascii=False)} calls\n{grammar.text}"
        else:
            lark = llguidance.grammar_from("gbnf", grammar.text)
        # Otherwise it allows only its own way to cut fixed text into tokens.
        lark += '\n%llguidance {"no_forcing": true}\n'
        tokenizer = vocabulary.for_llguidance(_matched_by_id(vocabulary, grammar))
        self._bits = b""
        # The process's own limits bound the work.
        limits = llguidance.LLParserLimits(
            initial_lexer_fuel=10**8, step_lexer_fuel=10**7, precompute_large_lexemes=False
        )
        self._matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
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


_vocabularies: dict[int, VocabularyCopy] = {}
_matchers: dict[int, tuple[GbnfBackend | LLGuidanceBackend, int]] = {}


def add_vocabulary(key: int, pieces: TokenPieces) -> None:
    if len(_vocabularies) == _MAX_VOCABULARIES:
        del _vocabularies[next(iter(_vocabularies))]
    _vocabularies[key] = VocabularyCopy(pieces)


def prepare(vocabulary_key: int, grammar: Grammar, dropped: Iterable[int]) -> bool:
    """Does the slow work that depends only on the vocabulary. False if the child lacks that."""
    for key in dropped:
        _matchers.pop(key, None)
    if not (vocabulary := _vocabularies.pop(vocabulary_key, None)):
        return False
    _vocabularies[vocabulary_key] = vocabulary
    if grammar.kind == "gbnf":
        _ = vocabulary.for_llama_cpp
    else:
        vocabulary.for_llguidance(_matched_by_id(vocabulary, grammar))
    return True


def start(key: int, vocabulary_key: int, grammar: Grammar, lead: str, tokens: list[int]) -> None:
    vocabulary = _vocabularies[vocabulary_key]
    matcher = _compile(vocabulary, grammar, lead)
    for token in tokens:
        matcher.accept(token)
    _matchers[key] = matcher, vocabulary.size


def allows(key: int, accepted: list[int], ids: bytes | None) -> bytes:
    """Advances past the `accepted` tokens, and then tests `ids`, or with None every token."""
    matcher, size = _matchers[key]
    for token in accepted:
        matcher.accept(token)
    tested = np.arange(size, dtype=np.int32) if ids is None else np.frombuffer(ids, np.int32)
    return matcher.allows(tested).tobytes()


def _matched_by_id(vocabulary: VocabularyCopy, grammar: Grammar) -> frozenset[int]:
    """The tokens that llguidance is not to match by their spelling."""
    if grammar.kind == "calls":
        controls = {special.token for special in vocabulary.specials if special.control}
        return frozenset((controls - grammar.preserved | {grammar.delimiter}) - {-1})
    return frozenset(
        special.token
        for special in vocabulary.specials
        if special.control or (special.spelling[:1], special.spelling[-1:]) == ("<", ">")
    )


def _compile(
    vocabulary: VocabularyCopy, grammar: Grammar, lead: str
) -> GbnfBackend | LLGuidanceBackend:
    """llguidance takes what llama.cpp cannot: Lark, left recursion and long repetitions."""
    if grammar.kind != "gbnf" or "::=" not in grammar.text:
        return LLGuidanceBackend(vocabulary, grammar, lead)
    bounds = re.findall(r"\{\s*\d+\s*,\s*(\d+)\s*\}", _GBNF_TEXT.sub(" ", grammar.text))
    if any(int(bound) > _MAX_REPEATS for bound in bounds):
        return LLGuidanceBackend(vocabulary, grammar)
    try:
        return GbnfBackend(vocabulary, grammar)
    except ValueError:  # Left recursion shows only once llama.cpp has parsed the rules.
        with contextlib.suppress(ValueError):
            return LLGuidanceBackend(vocabulary, grammar)
        raise
