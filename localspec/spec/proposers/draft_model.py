"""A draft model, whose slots follow the texts lazily."""

import math
from collections.abc import Callable, Sequence

from localspec.backend.interface import (
    MAX_ROWS,
    KVAllocator,
    KVSequence,
    ModelContext,
    Outputs,
    SeqBatch,
    shared_length,
)
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.sampling.logits import top
from localspec.sampling.request import Request
from localspec.spec.proposers.base import (
    MOST_PIECES,
    DraftRequest,
    DraftTiming,
    ProposerState,
    VerifyResult,
)
from localspec.spec.proposers.model_base import (
    CONSIDERED,
    GUESSES,
    LEAST_BELIEF,
    Best,
    ModelProposerBase,
)
from localspec.spec.tree import Odds, Path

# Attention leans on a text's first tokens, so they are read even when its middle is skipped.
_OPENING = 4
# A longer lag is read in passes of its own.
_SHORT_LAG = 32
# Fitted on SmolLM2: the log-odds of a guess are those of the draft's belief in it, and this much,
# and so much for each unit of the entropy of all its beliefs.
_BASE, _BY_ENTROPY = 4.4, -1.7


class DraftModelProposer(ModelProposerBase):
    kind = "draft"

    def __init__(
        self,
        name: str,
        context: ModelContext,
        allocator: KVAllocator,
        clock: Callable[[], float],
        target_vocabulary_size: int,
        draft_vocab: DraftVocab | None = None,
    ) -> None:
        super().__init__(name, clock, draft_vocab)
        self.context, self.allocator = context, allocator
        self.shared_ids = min(context.vocabulary_size, target_vocabulary_size)

    def follow(self, request: Request, slot: KVSequence) -> ProposerState:
        return self.enlist(DraftModelState(self, request), request)

    def run(self, asks: Sequence[DraftRequest], briefly: bool) -> DraftTiming:
        parts: dict[DraftModelState, SeqBatch] = {}
        most = self.context.chunk if briefly else self.context.size
        for ask in asks:
            assert isinstance(ask.follower, DraftModelState)
            waiting = sum(len(part.tokens) for part in parts.values())
            if part := ask.follower.prepare(ask, most, waiting):
                parts[ask.follower] = part
        if not parts:
            return DraftTiming()
        began, held = self.clock(), sum(len(part.slot.tokens) for part in parts.values())
        longest = max(len(part.tokens) for part in parts.values())
        width = asks[0].rows if longest <= MOST_PIECES * asks[0].rows else 0
        for start in range(0, longest, width or longest):
            pieces = {
                f: _piece(part, start, width) for f, part in parts.items() if part.tokens[start:]
            }
            for follower, logits in zip(
                pieces, self.context.run(list(pieces.values())), strict=True
            ):
                follower.take(logits)
        return DraftTiming(
            sum(len(part.tokens) for part in parts.values()), held, self.clock() - began
        )


def _piece(part: SeqBatch, start: int, width: int) -> SeqBatch:
    tokens = part.tokens[start : start + width]
    return SeqBatch(part.slot, tokens, len(tokens)) if width else part


class DraftModelState(ProposerState):
    """The slot's first `_settled` tokens stand for the text's first `_read`.

    The two differ once part of the text has been skipped, from `_gap` on. After the settled tokens
    come guesses, and `_tops` has the best logits after each position that had an output.
    """

    def __init__(self, model: DraftModelProposer, request: Request) -> None:
        self._model, self._request, self._text = model, request, request.text
        self.slot = model.allocator.take(request.text, request.label, request.options["cache_salt"])
        self._settled = self._read = 0
        self._gap: int | None = None
        self._tops: dict[int, Best] = {}

    def advance(self) -> str | None:
        ahead = self.slot.tokens[self._settled :]
        right = shared_length(ahead, self._own(self._text[self._read : self._read + len(ahead)]))
        self._settled, self._read = self._settled + right, self._read + right
        self._tops = {end: best for end, best in self._tops.items() if end >= self._settled}
        fits = len(self._text) < self._model.context.size
        return None if fits else f"the text has outgrown the context of {self._model.name}"

    def lag(self) -> int:
        return len(self._text) - self._read

    def skipped(self) -> int:
        return self._read - self._settled

    def rows(self, path: Path) -> int:
        if self.lag():
            return 1 + len(path)
        return max(1, len(path) - shared_length(self.slot.tokens[self._settled :], path))

    def guess(self, path: Path) -> Odds | None:
        if not (best := self._top(path)):
            return None
        beliefs = self._request.sampler.draft_probs(*best, len(path))
        ranked = sorted(zip(beliefs, best[0].tolist(), strict=True), reverse=True)[:GUESSES]
        entropy = -sum(belief * math.log(belief) for belief in beliefs if belief > 0)
        scale = math.exp(_BASE + _BY_ENTROPY * entropy)
        return {token: scale * belief for belief, token in ranked if belief > LEAST_BELIEF}

    def proposal(self, path: Path) -> dict[int, float] | None:
        best = self._top(path)
        return best and self._request.sampler.proposal(*best)

    def learn(self, outcome: VerifyResult) -> None:
        self._model.count(outcome, self._top)

    def close(self) -> None:
        self._model.followers.remove(self)
        self._model.allocator.release(self.slot)

    def prepare(self, ask: DraftRequest, most: int, waiting: int) -> SeqBatch | None:
        """Reads up to `most` tokens of a long lag, and gives the rows that are left for the pass.

        `waiting` rows of other texts will need cells too.
        """
        slot, path, context = self.slot, ask.path, self._model.context
        known = next((n for n in range(len(path) + 1) if not self._top(path[:n])), None)
        if known is None:
            return None
        opening, start = self._skip_to(ask.window)
        unread = self._own(opening + self._text[start : start + most])
        # Where the text's last token is held but its logits are not, it is run again.
        first = self._settled if unread else self._settled + known - 1
        rows = slot.tokens[first : self._settled] + unread
        self._tops = {end: best for end, best in self._tops.items() if end <= first}
        self._settled, self._read = self._settled + len(unread), min(len(self._text), start + most)
        rows += [] if self.lag() else self._own(path[max(0, known - 1) :])
        # At the very end of its context the model has no view of the deeper nodes.
        rows = (slot.truncate(first) + rows)[: context.size - len(slot.tokens)]
        if not self._model.allocator.ensure_free(waiting + len(rows) + ask.rows):
            # The next `advance` finds what the slot still shares with the text.
            self._settled, self._read, self._gap, self._tops = 0, 0, None, {}
            return None
        certain, of_prompt = self._settled - len(slot.tokens), self._request.prompt_length - start
        if certain > _SHORT_LAG or (certain >= 0 and (of_prompt > 0 or context.recurrent)):
            self._read_apart(rows[:certain], of_prompt)
            rows = rows[certain:]
        if rows and ask.rows:
            # The last tokens that it has read are run again as padding.
            first = max(0, len(slot.tokens) - -len(rows) % ask.rows)
            rows = slot.tokens[first:] + rows
            rows = slot.truncate(first) + rows
            return SeqBatch(slot, rows, min(len(rows), MAX_ROWS))
        outputs = min(len(rows), len(slot.tokens) + len(rows) - self._settled + 1, MAX_ROWS)
        return SeqBatch(slot, rows, outputs) if rows else None

    def take(self, outputs: Outputs) -> None:
        """These are of the slot's last tokens."""
        for end, row in enumerate(outputs, len(self.slot.tokens) - len(outputs) + 1):
            if end >= self._settled and end not in self._tops:
                ids, logits = top(row, CONSIDERED)
                if self._model.shared_ids < self._model.context.vocabulary_size:
                    shared = ids < self._model.shared_ids
                    ids, logits = ids[shared], logits[shared]
                if len(ids):
                    self._tops[end] = ids, logits

    def _read_apart(self, tokens: list[int], of_prompt: int) -> None:
        began = self._model.clock()
        if tokens:
            self.take(self.slot.feed(tokens))
        self.slot.checkpoint(lasting=of_prompt > 0)
        if of_prompt > 0 and tokens:
            share = min(1.0, of_prompt / len(tokens))
            self.reading_seconds += share * (self._model.clock() - began)

    def _skip_to(self, window: int) -> tuple[list[int], int]:
        """The opening that is still to be read, and the position from which to read on."""
        text = self._text
        if self._gap is not None and len(text) - self._gap <= window:
            self._settled = self._read = self._gap
            self._gap = None
        if self.lag() <= window + _OPENING:
            return [], self._read
        opening = text[self._read : _OPENING]
        if self._gap is None:
            self._gap = self._read + len(opening)
        return opening, len(text) - window

    def _top(self, path: Path) -> Best | None:
        """The best logits after the text and `path`, if they are at hand."""
        end = self._settled + len(path)
        if end not in self._tops or self.lag():
            return None
        return self._tops[end] if self.slot.tokens[self._settled : end] == self._own(path) else None

    def _own(self, tokens: Sequence[int]) -> list[int]:
        """Id 0 stands in for any that only the target's vocabulary has."""
        return [token if token < self._model.shared_ids else 0 for token in tokens]
