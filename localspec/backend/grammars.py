"""A grammar as a value, for those who write one and those who enforce it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    """`text` is GBNF (or llguidance's Lark), or the JSON of a schema.

    It governs the answer, and leaves any reasoning before it free. With triggers, the answer too is
    free until one of them comes: a token, or a match of a pattern, from its first group that is
    not empty. With `after`, the tokens of the prompt that it begins with, it governs the whole
    reply. Control tokens pass only if they are `preserved`, or if the text names them.
    """

    text: str
    kind: Literal["gbnf", "schema"] = "gbnf"
    trigger_tokens: tuple[int, ...] = ()
    trigger_patterns: tuple[str, ...] = ()
    after: tuple[int, ...] | None = None
    preserved: frozenset[int] = frozenset()
