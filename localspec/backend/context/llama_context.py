"""A llama.cpp context, which runs forward passes over one sequence or several."""

import contextlib
import ctypes
from collections.abc import Sequence

import numpy as np

from localspec.backend.context.handle import DRAFT_TOP_K, TARGET_TOP_K, ContextHandle
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.context.rollback import Rollback
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.image_chunks import ImageChunk
from localspec.backend.interface import MAX_OUTPUTS, MAX_RECOMPUTED, Outputs, SeqBatch
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.batch import Batch, grouped, grouped_by_length
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.kv.hidden_states import HiddenStateReader
from localspec.backend.kv.hybrid_kernels import HybridKernels
from localspec.backend.kv.recurrent import RecomputingSequence, ReplaySequence
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.step.functions import functions
from localspec.errors import DecodeError
from localspec.interrupt import Interrupt, Interrupted


class LlamaContext:
    """The `ModelContext` of a real model. All its `sequences` draw on one pool of `cells`.

    Sequences can share cells only with `can_seq_rm`. Without `ignores_idle`, every pass also pays
    for the cells of the sequences that are not in it. A draft head sets `hidden_reader`.
    """

    def __init__(self, weights: LlamaModel, settings: ContextSettings) -> None:
        self.weights, self.settings, self.recurrent = weights, settings, weights.recurrent
        # A wrong draft token costs only time, so a draft model need not score every token.
        narrow = weights.kernels and not settings.verifies and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if narrow else None
        self._open(sizes := ContextParams(weights, settings))
        if self._hybrid and not self._hybrid.start():
            self._resources.close()
            self._open(sizes := ContextParams(weights, settings, only_ggml=True))
        self.handle = handle = self._handle.handle
        self.can_seq_rm, self.chunk, self.batch = sizes.can_seq_rm, sizes.chunk, sizes.batch
        self.rollback, self.recomputes = sizes.rollback, sizes.rollback is Rollback.RECOMPUTE
        self.branches = MAX_OUTPUTS if self._hybrid else len(sizes.branch_seq_ids)
        # A draft model pads a batch by running tokens again, which a recurrent one cannot do. And
        # padding would undo every pass of a target that recomputes.
        pads = not self.recurrent or self.rollback is Rollback.SNAPSHOTS
        self.static_shapes = weights.offloaded and pads
        self.flash_attention = sizes.flash_attention
        self.ignores_idle = self.flash_attention is not False
        self.hidden_reader: HiddenStateReader | None = None
        self._batch = Batch(self.chunk, 1 + len(sizes.branch_seq_ids))
        self._branch_pool = BranchSeqPool(handle, sizes.branch_seq_ids, self.can_seq_rm)
        self._interrupt = Interrupt()
        self.size = settings.size
        self.max_tree_size = min(self._longest_tree(), self.size)
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.vocabulary_size = weights.vocabulary_size
        self.sequences = [self._new_sequence(sizes, n) for n in range(sizes.sequences)]

    @property
    def on_hybrid_kernels(self) -> bool:
        return bool(self._hybrid)

    def watch(self, interrupt: Interrupt) -> None:
        """Makes passes raise `Interrupted` once this flag is set."""
        if interrupt is self._interrupt:
            return
        if not self.recurrent:
            is_set = ctypes.cast(functions().is_set, llama_cpp.ggml_abort_callback)
            llama_cpp.llama_set_abort_callback(self.handle, is_set, interrupt.address)
        self._interrupt, self._handle.file_checked_at = interrupt, 0.0

    def use_threads(self, threads: int) -> None:
        """Sets the number of threads, which must not exceed that in its settings."""
        llama_cpp.llama_set_n_threads(self.handle, threads, threads)

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        self._branch_pool.n_lent = 0
        try:
            for part in parts:
                if part.sequence.num_to_recompute and not part.parents:
                    _own(part).catch_up()
            if len(parts) == 1 and 0 < len(parts[0].tokens) <= self.chunk:
                return [self._decode([self._prefill_images(parts[0])])]
            return self._run_in_groups([self._prefill_images(part) for part in parts])
        except BaseException:
            for part in parts:
                part.sequence.truncate(len(part.sequence.tokens))
            raise

    def passes(self) -> tuple[int, int]:
        return self._handle.passes()

    def close(self) -> None:
        self.sequences.clear()
        self._resources.close()

    def _open(self, sizes: ContextParams) -> None:
        weights, verifies = self.weights, self.settings.verifies
        top_k = TARGET_TOP_K if verifies else DRAFT_TOP_K
        if not _is_one_graph_a_pass(weights):
            top_k = 0
        with contextlib.ExitStack() as resources:
            # Between a GPU's layers, the CPU's work comes in many short graphs.
            self.pool = pool = ThreadPool(self.settings.threads, polls=weights.offloaded)
            resources.callback(pool.close)
            self._hybrid = hybrid = HybridKernels() if sizes.hybrid_kernels else None
            if hybrid:
                resources.callback(hybrid.close)
            ours, params = weights.kernels, sizes.params()
            self._handle = ContextHandle(
                weights, params, pool, ours, self.draft_vocab, top_k, verifies, hybrid
            )
            resources.callback(self._handle.close)
            self._resources = resources.pop_all()

    def _longest_tree(self) -> int:
        if self.recomputes:
            return MAX_RECOMPUTED
        if self.recurrent and self.rollback is not Rollback.REPLAY:
            return 1 + int(llama_cpp.llama_n_rs_seq(self.handle))
        return MAX_OUTPUTS

    def _new_sequence(self, sizes: ContextParams, seq_id: int) -> LlamaSequence:
        window = 0 if self.recurrent else self.weights.window
        parts = self.run, self._branch_pool, self.can_seq_rm, window, self.weights.connections
        arguments = self.handle, seq_id, *parts, sizes.layout
        if self._hybrid and self.rollback:
            return ReplaySequence(self._hybrid, sizes.spare_seq_ids, *arguments)
        if self.recomputes:
            return RecomputingSequence(sizes.spare_seq_ids[0], *arguments)
        return LlamaSequence(*arguments)

    def _run_in_groups(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        logits: dict[int, Outputs] = {}
        split = grouped_by_length if self.recurrent else grouped
        for group in split(parts, self.chunk):
            # The next pass overwrites the logits of the groups before.
            logits = {key: np.array(view, np.float32) for key, view in logits.items()}
            outputs = self._decode([self._prefill_excess(part) for part in group])
            for part in group:
                logits[id(part)], outputs = outputs[: part.outputs], outputs[part.outputs :]
        return [logits[id(part)] for part in parts]

    def _prefill_excess(self, part: SeqBatch) -> SeqBatch:
        """Prefills the start of a part that is too long for one batch, and gives the rest."""
        while len(part.tokens) > self.chunk:
            count = min(self.chunk, len(part.tokens) - part.outputs)
            self._decode([SeqBatch(part.sequence, part.tokens[:count], 0)])
            part = SeqBatch(part.sequence, part.tokens[count:], part.outputs)
        return part

    def _prefill_images(self, part: SeqBatch) -> SeqBatch:
        """Prefills a part up to the end of its last image, and gives the rest."""
        sequence, tokens, done = _own(part), part.tokens, 0
        if part.parents or not tokens or min(tokens) >= 0:
            return part
        if part.outputs and tokens[-1] < 0:
            raise DecodeError("The prompt ends with an image. Put some text after it.")
        for start, token in enumerate(tokens):
            if isinstance(token, ImageChunk):
                self._decode([self._prefill_excess(SeqBatch(sequence, tokens[done:start], 0))])
                done = start + token.cells
                sequence.prefill_image(tokens[start:done])
        return SeqBatch(sequence, tokens[done:], part.outputs)

    def _decode(self, parts: Sequence[SeqBatch]) -> Outputs:
        """Runs parts that fit in one batch."""
        if self._interrupt.is_set():
            raise Interrupted
        batch, outputs = self._batch, 0
        batch.clear()
        for part in parts:
            _own(part).add_to(batch, part)
            outputs += part.outputs
        if not batch.native.n_tokens:
            return self._handle.outputs(0)
        try:
            if self._hybrid and parts[0].parents:
                with self._hybrid.verifying({_own(part).seq_id: part.parents for part in parts}):
                    self._handle.run(batch)
            else:
                self._handle.run(batch)
        except DecodeError:
            # To gather these sequences, `find_slot` has given others cells that were never filled.
            self.weights.needs_new_contexts |= self.recurrent and len(parts) > 1
            for part in parts:
                part.sequence.truncate(0)
            raise
        logits = self._handle.outputs(outputs)
        for part in parts:
            if not part.parents:
                part.sequence.tokens += part.tokens
        if self.hidden_reader:
            self._pass_on_hidden_states([part for part in parts if part.tokens], self.hidden_reader)
        return logits

    def _pass_on_hidden_states(self, parts: Sequence[SeqBatch], reader: HiddenStateReader) -> None:
        states = reader.read(self._batch.native.n_tokens, sum(part.outputs for part in parts))
        for part in parts:
            sequence = _own(part)
            assert sequence.head_state
            count = part.outputs if reader.masked else len(part)
            if not reader.masked:
                states = states[sequence.num_to_recompute :]
            if part.parents:
                sequence.head_state.set_tree(states[:count])
            else:
                sequence.head_state.add(len(sequence.tokens) - count, states[:count])
            states = states[count:]


def _own(part: SeqBatch) -> LlamaSequence:
    assert isinstance(part.sequence, LlamaSequence)
    return part.sequence


def _is_one_graph_a_pass(weights: LlamaModel) -> bool:
    """Whether one top-k covers a pass. Some memories run only consecutive sequence ids together."""
    is_hybrid = llama_cpp.llama_model_is_hybrid(weights.handle)
    return not weights.recurrent or (is_hybrid and "deepseek4" not in weights.architecture)
