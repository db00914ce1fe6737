"""A tokenised prompt, together with the settings that constrain and parse its reply."""

from dataclasses import dataclass

from localspec.backend.grammar.definition import Grammar
from localspec.text.output.parser import ParserParams
from localspec.text.output.reasoning import ReasoningTags


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's tokens, and what its template requires of the reply.

    `thinking` is set if the prompt has already opened the reasoning `tags`, and with
    `continues_reasoning` it holds some reasoning too. Control tokens in the reply are skipped
    unless they are `preserved`. `dropped` counts truncated messages. With `answer_opening`, the
    reply follows either `grammar`, or those tokens and then the request's own schema or grammar.
    Later prompts are likely to differ after the `resume_points`.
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
    resume_points: tuple[int, ...] = ()
    continues_reasoning: bool = False

    @property
    def parsed_closings(self) -> list[str]:
        """The texts that end the reasoning, if llama.cpp's parser is what splits it off."""
        rules = self.parser_params and self.parser_params.rules
        return rules.closings if rules else []
