"""A llama.cpp context, which runs forward passes over one sequence or several."""

import contextlib
import ctypes
from collections.abc import Sequence

import numpy as np

from localspec.backend.context.handle import DRAFT_TOP_K, TARGET_TOP_K, ContextHandle
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.image_chunks import ImageChunk
from localspec.backend.interface import MAX_OUTPUTS, Outputs, SeqBatch
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.batch import Batch, grouped
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.kv.hidden_states import HiddenStateReader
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
        sizes = ContextParams(weights, settings)
        self.recurrent, self.can_seq_rm = weights.recurrent, sizes.can_seq_rm
        self.chunk, self.branches = sizes.chunk, len(sizes.branch_seq_ids)
        self.batch = sizes.batch
        # A draft model pads a batch by running tokens again, which a recurrent one cannot do.
        self.static_shapes = weights.offloaded and (settings.verifies or not weights.recurrent)
        self.flash_attention = sizes.flash_attention
        self.ignores_idle = self.flash_attention is not False
        ours = weights.kernels
        # A wrong draft token costs only time, so a draft model need not score every token.
        narrow = ours and not settings.verifies and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if narrow else None
        top_k = TARGET_TOP_K if settings.verifies else DRAFT_TOP_K
        if self.recurrent:
            top_k = 0  # Its pass may be several graphs, each with a top-k of its own.
        with contextlib.ExitStack() as resources:
            # Between a GPU's layers, the CPU's work comes in many short graphs.
            self.pool = pool = ThreadPool(settings.threads, polls=weights.offloaded)
            resources.callback(pool.close)
            params = sizes.params()
            self._handle = ContextHandle(
                weights, params, pool, ours, self.draft_vocab, top_k, settings.verifies
            )
            resources.callback(self._handle.close)
            self._resources = resources.pop_all()
        self.handle = handle = self._handle.handle
        self.weights, self.settings = weights, settings
        self.hidden_reader: HiddenStateReader | None = None
        self._batch = Batch(self.chunk, 1 + self.branches)
        self._branch_pool = BranchSeqPool(handle, sizes.branch_seq_ids, self.can_seq_rm)
        self._interrupt = Interrupt()
        undoable = llama_cpp.llama_n_rs_seq(handle)
        self.max_tree_size = min(1 + undoable if self.recurrent else MAX_OUTPUTS, settings.size)
        self.size = settings.size
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.vocabulary_size = weights.vocabulary_size
        window = 0 if self.recurrent else weights.window
        connections, layout = weights.connections, sizes.layout
        self.sequences = [
            LlamaSequence(
                handle, n, self.run, self._branch_pool, self.can_seq_rm, window, connections, layout
            )
            for n in range(sizes.sequences)
        ]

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

    def _run_in_groups(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        logits: list[Outputs] = []
        for group in grouped(parts, self.chunk):
            # The next pass overwrites the logits of the groups before.
            logits = [np.array(view, np.float32) for view in logits]
            outputs = self._decode([self._prefill_excess(part) for part in group])
            for part in group:
                logits.append(outputs[: part.outputs])
                outputs = outputs[part.outputs :]
        return logits

    def _prefill_excess(self, part: SeqBatch) -> SeqBatch:
        """Prefills the start of a part that is too long for one batch, and gives the rest."""
        while len(part.tokens) > self.chunk:
            count = min(self.chunk, len(part.tokens) - part.outputs)
            self._decode([SeqBatch(part.sequence, part.tokens[:count], 0)])
            part = SeqBatch(part.sequence, part.tokens[count:], part.outputs)
        return part

    def _prefill_images(self, part: SeqBatch) -> SeqBatch:
        """Prefills a part up to the end of its last image, and gives the rest."""
        sequence, tokens, done = part.sequence, part.tokens, 0
        if part.parents or not tokens or min(tokens) >= 0:
            return part
        assert isinstance(sequence, LlamaSequence)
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
            assert isinstance(part.sequence, LlamaSequence)
            part.sequence.add_to(batch, part)
            outputs += part.outputs
        if not batch.native.n_tokens:
            return self._handle.outputs(0)
        try:
            self._handle.run(batch)
        except DecodeError:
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
        states = reader.read(sum(map(len, parts)), sum(part.outputs for part in parts))
        for part in parts:
            assert isinstance(part.sequence, LlamaSequence)
            assert part.sequence.head_state
            count = part.outputs if reader.masked else len(part)
            if part.parents:
                part.sequence.head_state.set_tree(states[:count])
            else:
                part.sequence.head_state.add(len(part.sequence.tokens) - count, states[:count])
            states = states[count:]
