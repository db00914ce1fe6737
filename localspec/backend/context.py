"""A llama.cpp context and its passes, each over the rows of one text or several."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence

import numpy as np

from localspec.backend import native
from localspec.backend.batch import Batch
from localspec.backend.binding import llama_cpp
from localspec.backend.kernels.shortlist import Shortlist
from localspec.backend.settings import ContextSettings, Dimensions
from localspec.backend.slot import LlamaSlot
from localspec.backend.weights import Weights
from localspec.errors import DecodeError, LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec.passes.context import MAX_ROWS, Logits, Rows

_ABORTED = 2
# ggml asks whether to abort after every operation. `strlen` of the interrupt's buffer answers
# that without waiting for the GIL.
_IS_INTERRUPTED = ctypes.cast(
    ctypes.CDLL("msvcrt" if os.name == "nt" else None).strlen, llama_cpp.ggml_abort_callback
)


class LlamaContext:
    """The `Context` of real models. All its `slots` draw on one pool of `cells`.

    Only a cuttable model's slots can share cells. Without `ignores_idle`, every pass also pays for
    the cells of the texts that are not in it.
    """

    def __init__(self, weights: Weights, settings: ContextSettings) -> None:
        dimensions = Dimensions(weights, settings)
        self.recurrent, self.cuttable = weights.recurrent, dimensions.cuttable
        self.chunk, self._spare = dimensions.chunk, dimensions.spare
        self.branches = len(self._spare)
        self.flash_attention = dimensions.flash_attention
        self.ignores_idle = self.flash_attention is not False
        ours = weights.kernels
        # A wrong guess costs only time, so a draft need not look at every token.
        narrow = ours and not settings.verifies and not weights.offloaded
        self.shortlist = Shortlist(weights.vocabulary_size) if narrow else None
        opening = ours.opening(self.shortlist) if ours else contextlib.nullcontext()
        with native.logged() as log, opening:
            handle = llama_cpp.llama_init_from_model(weights.handle, dimensions.params())
        if not handle:
            raise LoadError(
                f"Cannot make a context of {settings.size} tokens for {weights.path.name}: "
                f"{native.complaint(log)}. Try a smaller context or another kv_type."
            )
        self._handle, self._file = handle, weights.file
        self._batch = Batch(self.chunk, 1 + len(self._spare))
        self._interrupt = Interrupt()
        undoable = llama_cpp.llama_n_rs_seq(handle)
        self.max_rows = min(1 + undoable if self.recurrent else MAX_ROWS, settings.size)
        self.size = settings.size
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.vocabulary_size = weights.vocabulary_size
        window = 0 if self.recurrent else weights.window
        self.slots = [
            LlamaSlot(handle, n, self.run, self.cuttable, window) for n in range(dimensions.slots)
        ]

    def watch(self, interrupt: Interrupt) -> None:
        """Makes passes raise `Interrupted` once this flag is set."""
        if not self.recurrent and interrupt is not self._interrupt:
            address = ctypes.c_void_p(ctypes.addressof(interrupt.buffer))
            llama_cpp.llama_set_abort_callback(self._handle, _IS_INTERRUPTED, address)
        self._interrupt = interrupt

    def run(self, parts: Sequence[Rows]) -> list[Logits]:
        spare, logits = list(self._spare), list[Logits]()
        for group in self._groups(parts):
            logits = [view.copy() for view in logits]
            try:
                outputs = self._decode(group, spare)
            except BaseException:
                for part in parts:
                    part.slot.truncate(len(part.slot.tokens))
                raise
            for part in group:
                logits.append(outputs[: part.outputs])
                outputs = outputs[part.outputs :]
        return logits

    def close(self) -> None:
        self.slots.clear()
        llama_cpp.llama_free(self._handle)

    def _groups(self, parts: Sequence[Rows]) -> Iterator[list[Rows]]:
        """As many parts at a time as a batch holds. One that is longer comes alone."""
        group: list[Rows] = []
        for part in parts:
            rows = sum(len(each.tokens) for each in group) + len(part.tokens)
            outputs = sum(each.outputs for each in group) + part.outputs
            if group and (rows > self.chunk or outputs > MAX_ROWS):
                yield group
                group = []
            group.append(part)
        yield group

    def _decode(self, parts: Sequence[Rows], spare: list[int]) -> Logits:
        if self._interrupt.is_set():
            raise Interrupted
        first = parts[0]
        while len(first.tokens) > self.chunk:
            count = min(self.chunk, len(first.tokens) - first.outputs)
            self._decode([Rows(first.slot, first.tokens[:count], 0)], spare)
            parts = [first := Rows(first.slot, first.tokens[count:], first.outputs)]
        self._file.require_unchanged()
        self._batch.clear()
        for part in parts:
            assert isinstance(part.slot, LlamaSlot)
            self._batch.add(part.tokens, *part.slot.place(part, spare), part.outputs)
        status = llama_cpp.llama_decode(self._handle, self._batch.native)
        # A GPU pass has only been queued so far, and its time must include the wait.
        llama_cpp.llama_synchronize(self._handle)
        if status == _ABORTED:
            raise Interrupted
        if status:
            for part in parts:
                part.slot.truncate(0)
            raise DecodeError(
                f"llama.cpp failed to decode (status {status}): {native.complaint()}. "
                "Try again with a smaller context or fewer gpu_layers."
            )
        self._file.require_unchanged()
        for part in parts:
            part.slot.tokens += () if part.parents else part.tokens
        if not (outputs := sum(part.outputs for part in parts)):
            return np.empty((0, self.vocabulary_size), np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        floats = (ctypes.c_float * (outputs * self.vocabulary_size)).from_address(address)
        return np.frombuffer(floats, np.float32).reshape(outputs, -1)
