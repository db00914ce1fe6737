"""Compares two models' vocabularies, to see whether their token ids mean the same."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from localspec_registry.metadata.header import TOKEN_TYPES, TOKENS, Header

NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6
MAX_EXTRA_TOKENS = 128
_PADDING = re.compile(rb"\[PAD\d+\]|<\|?(?:unused|dummy|pad)_?\d+\|?>")

Match = Literal["exact", "close", "none"]


@dataclass(frozen=True)
class VocabMatch:
    """The result of comparing two vocabularies, and its reason in words."""

    match: Match
    reason: str


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens and their GGUF token types, by id."""

    tokens: Sequence[bytes]
    types: Sequence[int]

    @classmethod
    def of(cls, header: Header) -> "Vocabulary":
        tokens, types = header.metadata.get(TOKENS), header.metadata.get(TOKEN_TYPES)
        if not isinstance(tokens, list):
            return cls([], [])
        if not isinstance(types, tuple) or len(types) != len(tokens):
            types = (NORMAL,) * len(tokens)
        return cls(tokens, types)

    def is_ordinary(self, token: int) -> bool:
        return self.types[token] in (NORMAL, BYTE) and not _PADDING.fullmatch(self.tokens[token])

    def key(self) -> str:
        """A hash of the ordinary tokens with their ids: equal keys can be paired."""
        ordinary = filter(self.is_ordinary, range(len(self.tokens)))
        return _digest(b"".join([b"%d %b\0" % (token, self.tokens[token]) for token in ordinary]))

    def checksum(self) -> str:
        """A hash of every token: equal checksums are an exact pair."""
        return _digest(b"\0".join(self.tokens))


def compare(target: Vocabulary, draft: Vocabulary) -> VocabMatch:
    """Compares the two. The target verifies all draft tokens, so only ordinary ones must agree."""
    if not target.tokens or not draft.tokens:
        return VocabMatch("none", "one of the files has no vocabulary")
    pairs = enumerate(zip(target.tokens, draft.tokens, strict=False))
    differing = [
        token
        for token, (ours, theirs) in pairs
        if ours != theirs and not (_PADDING.fullmatch(ours) and _PADDING.fullmatch(theirs))
    ]
    for token in differing:
        if target.is_ordinary(token) or draft.is_ordinary(token):
            return VocabMatch("none", f"the vocabularies differ: {_show(token, target, draft)}")
    shorter, longer = sorted((target, draft), key=lambda vocabulary: len(vocabulary.tokens))
    common = len(shorter.tokens)
    extra = sum(map(longer.is_ordinary, range(common, len(longer.tokens))))
    if extra:
        match: Match = "close" if extra <= MAX_EXTRA_TOKENS else "none"
        return VocabMatch(
            match, f"from id {common} on, one has {extra} tokens that the other lacks"
        )
    if differing:
        first = _show(differing[0], target, draft)
        return VocabMatch("close", f"only {len(differing)} special tokens differ: {first}")
    if len(longer.tokens) > common:
        return VocabMatch("exact", "the same vocabulary, apart from padding")
    return VocabMatch("exact", "the same vocabulary")


def _show(token: int, target: Vocabulary, draft: Vocabulary) -> str:
    ours, theirs = (side.tokens[token][:40].decode(errors="replace") for side in (target, draft))
    return f"id {token} is {ours!r} in the target and {theirs!r} in the draft"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
