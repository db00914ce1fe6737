"""A prompt in tokens, with all that is needed to steer and to read its reply."""

from dataclasses import dataclass

from localspec.backend.grammar.definition import Grammar
from localspec.text.output.parser import ParserParams
from localspec.text.output.reasoning import ReasoningTags


@dataclass(frozen=True)
class EncodedPrompt:
    """`thinking` is set where the prompt has already opened the block that `tags` enclose.

    Control tokens in the reply are silent unless they are `preserved`. `dropped` counts messages.
    With `answer_opening`, the reply follows either `grammar`, or those tokens and then the
    request's own schema or grammar.
    """

    tokens: list[int]
    tags: ReasoningTags | None = None
    thinking: bool = False
    stops: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    dropped: int = 0
    grammar: Grammar | None = None
    parser_params: ParserParams | None = None
    preserved: frozenset[int] = frozenset()
    answer_opening: tuple[int, ...] | None = None
