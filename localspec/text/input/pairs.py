"""Turns a query and its documents into the tokens that a reranker reads."""

import re

from localspec.backend.model.classifier import Classifier
from localspec.backend.model.tokenizer import Tokenizer
from localspec.errors import ContextError, OptionError
from localspec.text.input.processor import MOST_CHARACTERS_A_TOKEN
from localspec.text.input.special_tokens import SpecialTokens


class PairEncoder:
    """Encodes pairs of up to `limit` tokens. An encoder's texts lie between its `enclosing` tokens.

    The spelling of a control token in a query or a document stays text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        classifier: Classifier,
        enclosing: tuple[list[int], list[int]],
        limit: int,
    ) -> None:
        self._template, self._limit = classifier.template, limit
        self._before, self._after = enclosing
        self._between = self._after * (2 if classifier.repeats_separator else 1)
        self._special_tokens = SpecialTokens(tokenizer.specials, self._template, tokenizer.encode)

    def encode(self, query: object, documents: object, truncate: bool) -> list[list[int]]:
        """Checks all the documents, before any work is spent on one. A query is never cut."""
        if not isinstance(query, str) or not query.strip():
            raise OptionError(f"query must be a string with some text, not {query!r:.60}.")
        if not isinstance(documents, list | tuple):
            raise OptionError(f"documents must be a list of strings, not {documents!r:.60}.")
        most = self._limit * MOST_CHARACTERS_A_TOKEN
        if len(query) > most or len(self._pair(query, "")[0]) >= self._limit:
            raise ContextError(
                f"The query leaves no room for a document in this model's {self._limit} tokens. "
                "Shorten it."
            )
        pairs = []
        for number, document in enumerate(documents, 1):
            if not isinstance(document, str):
                raise OptionError(f"Document {number} must be a string, not {document!r:.60}.")
            (tokens, ending), cut = self._pair(query, document[:most]), len(document) > most
            if (cut or len(tokens) > self._limit) and not truncate:
                length = f"over {most} characters" if cut else f"{len(tokens)} tokens"
                raise ContextError(
                    f"With the query, document {number} has {length}, and this model reads at "
                    f"most {self._limit} tokens. Split it, or ask for `truncate` to rank its start."
                )
            del tokens[self._limit - ending : len(tokens) - ending]
            pairs.append(tokens)
        return pairs

    def _pair(self, query: str, document: str) -> tuple[list[int], int]:
        """The tokens, and how many of them follow the document."""
        special = self._special_tokens
        if not self._template:
            first, second = special.encode_text(query), special.encode_text(document)
            return self._before + first + self._between + second + self._after, len(self._after)
        texts = {"{query}": special.protect(query), "{document}": special.protect(document)}

        def filled(template: str) -> list[int]:
            return special.encode(re.sub("{query}|{document}", lambda at: texts[at[0]], template))

        return filled(self._template), len(filled(self._template.rpartition("{document}")[2]))
