"""A llama.cpp context and its passes, each over the rows of one text or several."""

import contextlib
import ctypes
import os
from collections.abc import Sequence

import numpy as np

from localspec.backend.context.batch import Batch, grouped
from localspec.backend.context.handle import DRAFT_TOP_K, TARGET_TOP_K, ContextHandle
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.image_chunks import ImageChunk
from localspec.backend.interface import MAX_ROWS, Outputs, SeqBatch
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.kv.hidden_states import HiddenStateReader
from localspec.backend.kv.memory import KVMemory
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError
from localspec.interrupt import Interrupt, Interrupted

# ggml asks whether to abort after every operation. `strlen` of the interrupt's buffer answers
# that without waiting for the GIL.
_IS_INTERRUPTED = ctypes.cast(
    ctypes.CDLL("msvcrt" if os.name == "nt" else None).strlen, llama_cpp.ggml_abort_callback
)


class LlamaContext:
    """The `Context` of real models. All its `slots` draw on one pool of `cells`.

    Only a cuttable model's slots can share cells. Without `ignores_idle`, every pass also pays for
    the cells of the texts that are not in it. A head sets `hidden_reader`.
    """

    def __init__(self, weights: LlamaModel, settings: ContextSettings) -> None:
        dimensions = ContextParams(weights, settings)
        self.recurrent, self.can_seq_rm = weights.recurrent, dimensions.can_seq_rm
        self.chunk, self.branches = dimensions.chunk, len(dimensions.branch_seq_ids)
        self.batch = dimensions.batch
        # A draft is padded by going back, which takes a recurrent one to its last checkpoint.
        self.static_shapes = weights.offloaded and (settings.verifies or not weights.recurrent)
        self.flash_attention = dimensions.flash_attention
        self.ignores_idle = self.flash_attention is not False
        ours = weights.kernels
        # A wrong guess costs only time, so a draft need not look at every token.
        narrow = ours and not settings.verifies and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if narrow else None
        # A recurrent model's pass may be several graphs, each with leaders of its own.
        leaders = 0 if self.recurrent else TARGET_TOP_K if settings.verifies else DRAFT_TOP_K
        with contextlib.ExitStack() as resources:
            # Between a GPU's layers, the CPU's work comes in many short graphs.
            self.pool = pool = ThreadPool(settings.threads, polls=weights.offloaded)
            resources.callback(pool.close)
            params = dimensions.params()
            self._runner = ContextHandle(
                weights, params, pool, ours, self.draft_vocab, leaders, trusted=True
            )
            resources.callback(self._runner.close)
            self._resources = resources.pop_all()
        self.handle = handle = self._runner.handle
        self.weights, self.settings = weights, settings
        self.hidden_reader: HiddenStateReader | None = None
        self._batch = Batch(self.chunk, 1 + self.branches)
        self._branch_pool = BranchSeqPool(
            KVMemory(handle), dimensions.branch_seq_ids, self.can_seq_rm
        )
        self._interrupt = Interrupt()
        undoable = llama_cpp.llama_n_rs_seq(handle)
        self.max_rows = min(1 + undoable if self.recurrent else MAX_ROWS, settings.size)
        self.size = settings.size
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.vocabulary_size = weights.vocabulary_size
        window = 0 if self.recurrent else weights.window
        connections, layout = weights.connections, dimensions.layout
        self.slots = [
            LlamaSequence(
                handle, n, self.run, self._branch_pool, self.can_seq_rm, window, connections, layout
            )
            for n in range(dimensions.slots)
        ]

    def watch(self, interrupt: Interrupt) -> None:
        """Makes passes raise `Interrupted` once this flag is set."""
        if interrupt is self._interrupt:
            return
        if not self.recurrent:
            address = ctypes.c_void_p(ctypes.addressof(interrupt.buffer))
            llama_cpp.llama_set_abort_callback(self.handle, _IS_INTERRUPTED, address)
        self._interrupt, self._runner.checked = interrupt, 0.0

    def use_threads(self, threads: int) -> None:
        """At most as many as its settings have."""
        llama_cpp.llama_set_n_threads(self.handle, threads, threads)

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        logits: list[Outputs] = []
        self._branch_pool.begin_pass()
        try:
            for group in grouped([self._past_images(part) for part in parts], self.chunk):
                logits = [np.array(view, np.float32) for view in logits]
                outputs = self._decode([part for part in group if part.tokens])
                for part in group:
                    logits.append(outputs[: part.outputs])
                    outputs = outputs[part.outputs :]
        except BaseException:
            for part in parts:
                part.slot.truncate(len(part.slot.tokens))
            raise
        return logits

    def passes(self) -> tuple[int, int]:
        return self._runner.passes()

    def close(self) -> None:
        self.slots.clear()
        self._resources.close()

    def _past_images(self, part: SeqBatch) -> SeqBatch:
        """Reads up to the end of its last tile, and gives the rows that are left."""
        slot, tokens, done = part.slot, part.tokens, 0
        if part.parents or min(tokens, default=0) >= 0:
            return part
        assert isinstance(slot, LlamaSequence)
        if part.outputs and tokens[-1] < 0:
            raise DecodeError("The prompt ends with an image. Put some text after it.")
        for at, tile in enumerate(tokens):
            if isinstance(tile, ImageChunk):
                self._decode([SeqBatch(slot, tokens[done:at], 0)] if at > done else [])
                slot.see(tokens[at : (done := at + tile.cells)])
        return SeqBatch(slot, tokens[done:], part.outputs)

    def _decode(self, parts: Sequence[SeqBatch]) -> Outputs:
        if self._interrupt.is_set():
            raise Interrupted
        if not parts:
            return self._runner.outputs(0)
        first = parts[0]
        while len(first.tokens) > self.chunk:
            count = min(self.chunk, len(first.tokens) - first.outputs)
            self._decode([SeqBatch(first.slot, first.tokens[:count], 0)])
            parts = [first := SeqBatch(first.slot, first.tokens[count:], first.outputs)]
        self._batch.clear()
        for part in parts:
            assert isinstance(part.slot, LlamaSequence)
            self._batch.add(part.tokens, *part.slot.place(part), part.outputs)
        try:
            self._runner.run(self._batch)
        except DecodeError:
            for part in parts:
                part.slot.truncate(0)
            raise
        outputs = self._runner.outputs(sum(part.outputs for part in parts))
        for part in parts:
            part.slot.tokens += () if part.parents else part.tokens
        if self.hidden_reader:
            self._hand_out(parts, self.hidden_reader)
        return outputs

    def _hand_out(self, parts: Sequence[SeqBatch], hidden_reader: HiddenStateReader) -> None:
        """Gives the pass's hidden states to the trails of its texts."""
        states = hidden_reader.read(sum(map(len, parts)), sum(part.outputs for part in parts))
        for part in parts:
            assert isinstance(part.slot, LlamaSequence)
            assert part.slot.head_state
            count = part.outputs if hidden_reader.masked else len(part)
            if part.parents:
                part.slot.head_state.offer(states[:count])
            else:
                part.slot.head_state.add(len(part.slot.tokens) - count, states[:count])
            states = states[count:]
