"""Masks the logits so that the answer follows a grammar. Reasoning before it stays free."""

import llguidance
import numpy as np

from localspec.backend.tokenizer import Tokenizer
from localspec.errors import GrammarError
from localspec.options import RequestOptions
from localspec.passes.context import Logits
from localspec.sampling.schema import compile_schema
from localspec.text.prompts import EncodedPrompt
from localspec.text.reasoning import ReasoningSplitter


class Grammar:
    def __init__(
        self, options: RequestOptions, tokenizer: Tokenizer, prompt: EncodedPrompt
    ) -> None:
        self._tokenizer = tokenizer
        self._tags = prompt.tags
        self._splitter = ReasoningSplitter(prompt.tags, prompt.thinking)
        self._thought = ""
        # A model that opens the block itself may do so first, if its tag starts with one token.
        opening = prompt.tags.opening if prompt.tags and not prompt.thinking else ""
        starts = [s for s in tokenizer.specials if s.spelling and opening.startswith(s.spelling)]
        self._opening = tokenizer.encode(opening[len(starts[0].spelling) :]) if starts else []
        self._opening[:0] = [special.token for special in starts[:1]]
        self._opened = 0
        grammar = _compile(options)
        with tokenizer.lock:
            tokenizer.require_open()
            self._matcher = llguidance.LLMatcher(tokenizer.for_grammars, grammar, log_level=0)
            self._matcher.compute_bitmask()
        self._require_sound()

    def mask(self, logits: Logits) -> Logits:
        if self._splitter.thinking:
            allowed = np.ones(len(logits), bool)
            allowed[[*self._tokenizer.end_tokens, *self._overshooting()]] = False
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._require_sound()
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
            if self._opened:
                allowed[:] = False
            allowed[self._opening[:1]] = True
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        piece = self._tokenizer.piece(token).decode(errors="replace")
        if self._splitter.thinking:
            self._splitter.feed(piece)
            self._thought = (self._thought + piece)[-32:]
        elif self._opening[:1] == [token]:
            self._splitter.feed(piece)
            del self._opening[0]
            self._opened = len(self._opening)
        elif token not in self._tokenizer.end_tokens:
            self._opening = []
            self._matcher.consume_token(token)
            self._require_sound()

    def _overshooting(self) -> list[int]:
        """Tokens that would end a half-written closing tag and run on into the answer."""
        closing = self._tags.closing if self._tags else ""
        written = [n for n in range(2, len(closing)) if self._thought.endswith(closing[:n])]
        if not written:
            return []
        rest = closing[written[-1] :].encode()
        pieces = enumerate(map(self._tokenizer.piece, range(self._tokenizer.size)))
        return [t for t, p in pieces if p.startswith(rest) and p[len(rest) :].strip(b"\n")]

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().split("\n")[0]
            raise GrammarError(
                f"The schema or grammar cannot be enforced: {reason:.300}. Correct or simplify it."
            )


def _compile(options: RequestOptions) -> str:
    if options["json_schema"] is not None:
        return compile_schema(options["json_schema"])
    try:
        return llguidance.grammar_from("gbnf", options["grammar"] or "")
    except Exception as error:  # The GBNF reader raises bare exceptions.
        raise GrammarError(
            f"The grammar is not valid GBNF or Lark: {error!s:.300}. Correct it."
        ) from error
