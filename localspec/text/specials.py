"""Keeps control tokens for the template: the same spellings in a message stay text."""

import itertools
import re
from collections.abc import Callable, Iterable

from localspec.backend.tokenizer import Special

# A Unicode noncharacter, reserved for a program's own use.
_BREAK = "\ufdd0"


class Markup:
    """The tokens that give a prompt its structure."""

    def __init__(
        self, specials: Iterable[Special], template: str, encode: Callable[[str], list[int]]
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
        self._first_character = re.compile(f"(?={_any_of(self._tokens)})(.)", re.DOTALL)
        eager = _any_of(text for text, special in self._tokens.items() if not special.control)
        self._before_eager = re.compile(f"(?={eager})")

    def protect(self, text: str) -> str:
        """Breaks each spelling in a message, invisibly, until `encode` mends it as text."""
        return self._first_character.sub(rf"\1{_BREAK}", text.replace(_BREAK, "\ufffd"))

    def encode(self, rendered: str) -> list[int]:
        """Unbroken spellings become their tokens."""
        parts = self._spelling.split(rendered)
        specials = [self._tokens[spelling] for spelling in parts[1::2]]
        tokens: list[int] = []
        for index, text in enumerate(parts[::2]):
            following = specials[index] if index < len(specials) else None
            if index and specials[index - 1].strips_right:
                text = text.lstrip()
            if following and following.strips_left:
                text = text.rstrip()
            tokens += self.encode_text(text.replace(_BREAK, ""))
            tokens += [following.token] if following else []
        return tokens

    def encode_text(self, text: str) -> list[int]:
        """No spelling becomes a token of the markup."""
        cuts = [0, *(found.start() + 1 for found in self._before_eager.finditer(text)), len(text)]
        pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
        return [token for piece in pieces if piece for token in self._encode(piece)]


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
