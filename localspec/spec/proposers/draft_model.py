"""The proposer that runs a small model with the target's vocabulary."""

import math
from collections.abc import Callable, Sequence

from localspec.backend.interface import (
    MAX_OUTPUTS,
    KVAllocator,
    KVSequence,
    ModelContext,
    Outputs,
    SeqBatch,
    shared_length,
)
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.step.logits import BestLogits, best_logits
from localspec.spec.proposers.base import DraftRequest, DraftTiming, ProposerInput, ProposerState
from localspec.spec.proposers.model_base import NUM_LOGITS, ModelProposerBase, ModelState
from localspec.spec.shapes import MAX_PIECES
from localspec.spec.tree import Odds, Path

# Attention leans on a sequence's first tokens, so they are prefilled even if its middle is skipped.
ATTENTION_SINKS = 4
# More uncomputed tokens than this are prefilled in passes of their own.
_MAX_INLINE_PREFILL = 32
# Fitted on SmolLM2: the log-odds of a draft token are the logarithm of its probability, plus this
# much, plus so much for each unit of the distribution's entropy.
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
        self.num_shared_ids = min(context.vocabulary_size, target_vocabulary_size)

    def begin(self, request: ProposerInput, kv: KVSequence) -> ProposerState:
        return DraftModelState(self, request)

    def run(self, requests: Sequence[DraftRequest], others_wait: bool) -> DraftTiming:
        context, width = self.context, self.shape.size if self.shape else 0
        max_prefill = context.chunk if others_wait else context.size
        parts: dict[DraftModelState, SeqBatch] = {}
        num_tokens = num_cached = longest = 0
        for state, path in requests:
            assert isinstance(state, DraftModelState)
            if part := state.prepare(path, max_prefill, num_tokens, width):
                parts[state], longest = part, max(longest, len(part))
                num_tokens, num_cached = (
                    num_tokens + len(part),
                    num_cached + len(part.sequence.tokens),
                )
        began = self.clock()
        if 0 < width < longest <= MAX_PIECES * width:
            for start in range(0, longest, width):
                self._run({state: _piece(part, start, width) for state, part in parts.items()})
        elif parts:
            self._run(parts)
        return DraftTiming(num_tokens, num_cached, self.clock() - began)

    def _run(self, parts: "dict[DraftModelState, SeqBatch]") -> None:
        for state, logits in zip(parts, self.context.run(list(parts.values())), strict=True):
            state.store(logits)


def _piece(part: SeqBatch, start: int, width: int) -> SeqBatch:
    tokens = part.tokens[start : start + width]
    return SeqBatch(part.sequence, tokens, len(tokens))


class DraftModelState(ModelState):
    """The draft model's own copy of a request's sequence, which it extends only when it drafts.

    The first `_num_kept` tokens of `kv` stand for the request's first `_num_computed`, and draft
    tokens follow them. The two numbers differ once tokens have been skipped, from `_gap` on.
    """

    proposer: DraftModelProposer

    def __init__(self, proposer: DraftModelProposer, request: ProposerInput) -> None:
        self._tokens, self._context = request.token_ids, proposer.context
        self.kv = proposer.allocator.allocate(
            self._tokens, request.label, request.options["cache_salt"]
        )
        super().__init__(proposer, request)
        self._num_kept = self._num_computed = 0
        self._gap: int | None = None
        # The best logits after each path from the end of the first `_length` tokens.
        self._best: dict[Path, BestLogits] = {}
        self._length = len(self._tokens)
        self._path: Path = ()

    def sync(self) -> str | None:
        ahead, start = self.kv.tokens[self._num_kept :], self._num_computed
        accepted = shared_length(ahead, self._known_ids(self._tokens[start : start + len(ahead)]))
        self._num_kept += accepted
        self._num_computed += accepted
        new, self._length = tuple(self._tokens[self._length :]), len(self._tokens)
        if new in self._best:
            depth = len(new)
            self._best = {p[depth:]: best for p, best in self._best.items() if p[:depth] == new}
        else:
            self._best.clear()
        if self._length >= self._context.size:
            return f"the text has outgrown the context of {self.proposer.name}"
        return None

    def best_after(self, path: Path) -> BestLogits | None:
        return self._best.get(path)

    def draft(self, path: Path) -> Odds | None:
        if not (best := self._best.get(path)):
            return None
        probs, entropy = self.request.sampler.draft_probs(best, len(path))
        scale = math.exp(_BASE + _BY_ENTROPY * entropy)
        return {token: scale * prob for token, prob in probs.items()}

    def close(self) -> None:
        super().close()
        self.proposer.allocator.free(self.kv)

    def num_uncomputed_tokens(self) -> int:
        return self._length - self._num_computed

    def num_skipped_tokens(self) -> int:
        return self._num_computed - self._num_kept

    def batch_size(self, path: Path) -> int:
        if self._length > self._num_computed:
            return 1 + len(path)
        if path[:-1] == self._path:
            return 1
        return max(1, len(path) - shared_length(self.kv.tokens[self._num_kept :], path))

    def prepare(self, path: Path, max_prefill: int, reserved: int, width: int) -> SeqBatch | None:
        """Prefills up to `max_prefill` uncomputed tokens, and gives the batch that is left to run.

        Other requests' batches will need `reserved` cells. With a `width`, the batch is padded to a
        multiple of that.
        """
        if path in self._best:
            return None
        kv, start = self.kv, self._num_computed
        tokens, self._path = self._known_ids(path), path
        if self._length > start or self._gap is not None:
            sinks, start = self._skip_to_window()
            uncomputed = self._known_ids(sinks + self._tokens[start : start + max_prefill])
            self._num_computed = min(self._length, start + max_prefill)
        else:
            uncomputed = []
        keep = self._num_kept
        if uncomputed:
            self._num_kept += len(uncomputed)
            tokens = uncomputed if self._length > self._num_computed else uncomputed + tokens
        elif () in self._best:
            # The last token of the path is always run, for its logits.
            shared = shared_length(kv.tokens[keep:], tokens[:-1])
            keep, tokens = keep + shared, tokens[shared:]
        else:
            keep -= 1
            tokens = [kv.tokens[keep], *tokens]
        if keep < len(kv.tokens):
            tokens = kv.truncate(keep) + tokens
        # At the very end of its context the model has no view of the deeper nodes.
        del tokens[self._context.size - len(kv.tokens) :]
        if not self.proposer.allocator.ensure_free(reserved + len(tokens) + width):
            # The next `sync` finds what the sequence still shares with the request.
            self._num_kept, self._num_computed, self._gap = 0, 0, None
            return None
        certain, of_prompt = self._num_kept - len(kv.tokens), self.request.num_prompt_tokens - start
        # A recurrent model needs a checkpoint before its draft tokens.
        apart = of_prompt > 0 or self._context.recurrent
        if certain > _MAX_INLINE_PREFILL or (certain >= 0 and apart):
            self._prefill(tokens[:certain], of_prompt)
            tokens = tokens[certain:]
        return self._batch(tokens, width) if tokens else None

    def store(self, outputs: Outputs) -> None:
        """Keeps the best logits of the last pass, whose rows are those of `kv`'s last tokens."""
        if self._length > self._num_computed:
            return
        last = len(self.kv.tokens) - self._num_kept
        for depth in range(max(0, last + 1 - len(outputs)), last + 1):
            if (path := self._path[:depth]) not in self._best:
                row = outputs[depth - last - 1]
                if (best := best_logits(row, NUM_LOGITS, self.proposer.num_shared_ids)).count:
                    self._best[path] = best

    def _batch(self, tokens: list[int], width: int) -> SeqBatch:
        kv = self.kv
        if not width:
            outputs = len(kv.tokens) + len(tokens) - self._num_kept + 1
            return SeqBatch(kv, tokens, min(len(tokens), outputs, MAX_OUTPUTS))
        if excess := len(tokens) % width:
            # The last tokens that it has computed are run again as padding.
            keep = max(0, len(kv.tokens) - (width - excess))
            tokens = kv.tokens[keep:] + tokens
            tokens = kv.truncate(keep) + tokens
        return SeqBatch(kv, tokens, min(len(tokens), MAX_OUTPUTS))

    def _prefill(self, tokens: list[int], of_prompt: int) -> None:
        began = self.proposer.clock()
        kv, start = self.kv, len(self.kv.tokens)
        # Once tokens have been skipped, no later prompt matches beyond the attention sinks.
        needed = not self._context.can_seq_rm and self._gap is None
        points = self.request.resume_points if needed else ()
        for point in sorted(points):
            if len(kv.tokens) < point < start + len(tokens):
                kv.feed(tokens[len(kv.tokens) - start : point - start], 0)
                kv.checkpoint(lasting=True, resume_points=points)
        if tokens:
            self.store(kv.feed(tokens[len(kv.tokens) - start :]))
        kv.checkpoint(lasting=of_prompt > 0, resume_points=points)
        if of_prompt > 0 and tokens:
            share = min(1.0, of_prompt / len(tokens))
            self.prefill_seconds += share * (self.proposer.clock() - began)

    def _skip_to_window(self) -> tuple[list[int], int]:
        """Gives the attention sinks that it lacks, and the position from which to go on."""
        if self._gap is not None and self._length - self._gap <= self.window:
            self._num_kept = self._num_computed = self._gap
            self._gap = None
        if self.num_uncomputed_tokens() <= self.window + ATTENTION_SINKS:
            return [], self._num_computed
        sinks = self._tokens[self._num_computed : ATTENTION_SINKS]
        if self._gap is None:
            self._gap = self._num_computed + len(sinks)
        return sinks, self._length - self.window

    def _known_ids(self, tokens: Sequence[int]) -> list[int]:
        """Id 0 stands in for any that only the target's vocabulary has."""
        limit = self.proposer.num_shared_ids
        if tokens and max(tokens) >= limit:
            return [token if token < limit else 0 for token in tokens]
        return list(tokens)
