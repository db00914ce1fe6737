"""A grammar as a value, for those who write one and those who enforce it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    """`text` is the user's GBNF or Lark, the JSON of a schema, or our Lark for tool calls.

    It governs the answer, and leaves any reasoning before it free. With triggers, the answer too is
    free until one of them comes: a token, or a match of a pattern, from its first group that is
    not empty. Control tokens pass only if they are `preserved`, or if the text names them.

    A grammar for calls has the rule `calls` in place of a start. It matches `preserved` tokens by
    their spelling, and `delimiter` only by its id. It also begins inside the reasoning, at the text
    `ends_reasoning`.
    """

    text: str
    kind: Literal["gbnf", "schema", "calls"] = "gbnf"
    trigger_tokens: tuple[int, ...] = ()
    trigger_patterns: tuple[str, ...] = ()
    preserved: frozenset[int] = frozenset()
    delimiter: int = -1
    ends_reasoning: str = ""
