"""Tokenises a rendered prompt so that only the template, and no message, gives control tokens."""

import itertools
import re
from collections.abc import Callable, Iterable

from localspec.backend.model.tokenizer import SpecialToken

# A Unicode noncharacter, reserved for a program's own use.
_BREAK = "\ufdd0"
_CACHED_CHARACTERS = 1_000_000


class SpecialTokens:
    """The special tokens that give a prompt its structure.

    `protect` puts an invisible break into their spellings in a message. After rendering, `encode`
    makes tokens of the unbroken spellings, and tokenises the broken ones as plain text.
    """

    def __init__(
        self, specials: Iterable[SpecialToken], template: str, encode: Callable[[str], list[int]]
    ) -> None:
        self._encode = encode
        # Some files type their turn markers as user-defined; the template tells them apart.
        self._tokens = {
            special.spelling: special
            for special in specials
            if len(special.spelling) > 1
            if special.control or (special.spelling[0] in "<[" and special.spelling in template)
        }
        self._spelling = re.compile(f"({_any_of(self._tokens)})")
        # Testing the first character spares trying thousands of spellings at every place.
        firsts = _any_of({spelling[0] for spelling in self._tokens})
        self._first_character = re.compile(f"(?={firsts})(?={_any_of(self._tokens)})(.)", re.DOTALL)
        user_defined = _any_of(
            text for text, special in self._tokens.items() if not special.control
        )
        self._before_user_defined = re.compile(f"(?={firsts})(?={user_defined})")
        self._cache: dict[str, list[int]] = {}
        self._cache_size = 0

    def protect(self, text: str) -> str:
        return self._first_character.sub(rf"\1{_BREAK}", text.replace(_BREAK, "\ufffd"))

    def encode(self, rendered: str) -> list[int]:
        parts = self._spelling.split(rendered)
        specials = [self._tokens[spelling] for spelling in parts[1::2]]
        tokens: list[int] = []
        for index, text in enumerate(parts[::2]):
            following = specials[index] if index < len(specials) else None
            if index and specials[index - 1].strips_right:
                text = text.lstrip()
            if following and following.strips_left:
                text = text.rstrip()
            tokens += self._encode_cached(text.replace(_BREAK, ""))
            tokens += [following.token] if following else []
        return tokens

    def runs(self, rendered: str) -> list[tuple[str, int]]:
        """Each unbroken spelling with its token, and the text between them with -1."""
        parts = enumerate(self._spelling.split(rendered))
        return [
            (part, self._tokens[part].token) if index % 2 else (part.replace(_BREAK, ""), -1)
            for index, part in parts
        ]

    def encode_text(self, text: str) -> list[int]:
        """Tokenises text, cut inside user-defined tokens, as llama_tokenize parses those."""
        cuts = [
            0,
            *(found.start() + 1 for found in self._before_user_defined.finditer(text)),
            len(text),
        ]
        pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
        return [token for piece in pieces if piece for token in self._encode(piece)]

    def _encode_cached(self, text: str) -> list[int]:
        """`encode_text` with a cache, as a chat's earlier messages come again with every turn."""
        if (tokens := self._cache.get(text)) is None:
            if self._cache_size > _CACHED_CHARACTERS:
                self._cache, self._cache_size = {}, 0
            tokens = self._cache[text] = self.encode_text(text)
            self._cache_size += len(text) + 100
        return tokens


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
