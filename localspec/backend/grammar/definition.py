"""Defines a grammar as a value, which the code that writes one hands to a `GrammarMatcher`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    """A constraint on a reply: the user's GBNF or Lark, a JSON schema, or our Lark for tool calls.

    It governs the answer, and leaves any reasoning before it free. Control tokens are allowed only
    if the text names them.

    The other fields are for tool calls, whose grammar starts at the rule `calls`. With triggers,
    the answer too is free until one of them comes: a token, or a match of a pattern, from its first
    group that is not empty. The grammar matches `preserved` control tokens by their spelling, and
    `delimiter` only by its id. It also begins inside the reasoning, at the text `ends_reasoning`.
    """

    text: str
    kind: Literal["gbnf", "schema", "calls"] = "gbnf"
    trigger_tokens: tuple[int, ...] = ()
    trigger_patterns: tuple[str, ...] = ()
    preserved: frozenset[int] = frozenset()
    delimiter: int = -1
    ends_reasoning: str = ""
