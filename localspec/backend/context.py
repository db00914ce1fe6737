"""A llama.cpp context that knows which tokens it holds."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp
import numpy as np

from localspec.backend import kernels, native
from localspec.backend.batch import Batch
from localspec.backend.checkpoints import Checkpoints
from localspec.backend.kernels.shortlist import Shortlist
from localspec.backend.weights import Weights
from localspec.decoding.context import MAX_LEAVES, MAX_ROWS, Logits
from localspec.errors import DecodeError, LoadError
from localspec.interrupt import Interrupt, Interrupted

# Each undoable row costs a hybrid model one more copy of its recurrent state.
_UNDOABLE_ROWS = 5
_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_ABORTED = 2
# ggml asks whether to abort after every operation. `strlen` of the interrupt's buffer answers
# that without waiting for the GIL.
_IS_INTERRUPTED = ctypes.cast(
    ctypes.CDLL("msvcrt" if os.name == "nt" else None).strlen, llama_cpp.ggml_abort_callback
)


@dataclass(frozen=True)
class ContextSettings:
    size: int
    threads: int
    kv_type: str
    flash_attention: bool | None
    verifies: bool


def _flash_attention(settings: ContextSettings, weights: Weights) -> bool | None:
    """None leaves it to llama.cpp, which would turn it off on finding that our kernels take it."""
    if settings.flash_attention is not None:
        return settings.flash_attention
    needed = settings.kv_type.startswith("q")
    if weights.kernels and (needed or kernels.attends(weights.head_sizes(), settings.kv_type)):
        return True
    # llama.cpp's own CPU kernel for it is slow on few rows.
    return None if needed or weights.offloaded else False


class LlamaContext:
    """The `Context` of real models. Sequence 0 holds exactly `tokens` between calls."""

    def __init__(self, weights: Weights, settings: ContextSettings) -> None:
        self.recurrent = weights.recurrent
        self.max_leaves = MAX_LEAVES if settings.verifies and not self.recurrent else 1
        # A GPU pass cannot be interrupted but is quick; a recurrent one must not be.
        self.chunk = 512 if weights.offloaded else 48 if self.recurrent else 128
        rows = max(self.chunk, MAX_ROWS)
        self.flash_attention = _flash_attention(settings, weights)
        ours = weights.kernels
        # A wrong guess costs only time, so a draft need not look at every token.
        narrow = ours and not settings.verifies and not weights.offloaded
        self.shortlist = Shortlist(weights.vocabulary_size) if narrow else None
        opening = ours.opening(self.shortlist) if ours else contextlib.nullcontext()
        with native.logged() as log, opening:
            handle = llama_cpp.llama_init_from_model(weights.handle, self._params(settings, rows))
        if not handle:
            raise LoadError(
                f"Cannot make a context of {settings.size} tokens for {weights.path.name}: "
                f"{native.complaint(log)}. Try a smaller context or another kv_type."
            )
        self._handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._window = weights.window
        self._batch = Batch(rows, self.max_leaves)
        self._checkpoints = Checkpoints(handle)
        self._interrupt = Interrupt()
        self._tree: tuple[Sequence[int], list[list[int]]] = ((), [])
        undoable = llama_cpp.llama_n_rs_seq(handle)
        self.max_rows = min(1 + undoable if self.recurrent else MAX_ROWS, settings.size)
        self.size = settings.size
        self.vocabulary_size = weights.vocabulary_size
        self.tokens: list[int] = []
        self.seconds = 0.0

    def _params(self, settings: ContextSettings, rows: int) -> llama_cpp.llama_context_params:
        params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
        # llama.cpp shrinks its batch to the context, and aborts on a larger one.
        params.n_ctx = max(settings.size, rows)
        params.n_batch = params.n_ubatch = rows
        params.n_outputs_max = MAX_ROWS
        params.n_seq_max = self.max_leaves
        params.n_rs_seq = _UNDOABLE_ROWS if settings.verifies and self.recurrent else 0
        params.n_threads = params.n_threads_batch = settings.threads
        params.type_k = params.type_v = _GGML_TYPES[settings.kv_type]
        params.flash_attn_type = {None: -1, False: 0, True: 1}[self.flash_attention]
        params.kv_unified = True
        # Without this, a far rollback on a sliding window succeeds and gives wrong logits.
        params.swa_full = True
        return params

    def watch(self, interrupt: Interrupt) -> None:
        if not self.recurrent:
            address = ctypes.c_void_p(ctypes.addressof(interrupt.buffer))
            llama_cpp.llama_set_abort_callback(self._handle, _IS_INTERRUPTED, address)
        self._interrupt = interrupt

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Logits:
        while len(tokens) > max(self.chunk, outputs):
            count = min(self.chunk, len(tokens) - outputs)
            self.feed(tokens[:count], 0)
            tokens = tokens[count:]
        start = len(self.tokens)
        logits = self._decode(tokens, range(start, start + len(tokens)), outputs)
        self.tokens += tokens
        return logits

    def feed_tree(self, tokens: Sequence[int], parents: Sequence[int]) -> Logits:
        start = len(self.tokens)
        positions = [start]
        for parent in parents[1:]:
            positions.append(positions[parent] + 1)
        # Each leaf has a sequence, and a row belongs to those of all the leaves below it.
        owners: list[list[int]] = [[] for _ in tokens]
        for sequence, row in enumerate(sorted(set(range(len(tokens))) - set(parents))):
            if sequence:
                self._share_prefix(sequence)
            while row >= 0:
                owners[row].append(sequence)
                row = parents[row]
        self._tree = (tokens, owners)
        return self._decode(tokens, positions, len(tokens), owners if len(owners[0]) > 1 else ())

    def keep(self, path: Sequence[int]) -> None:
        (tokens, owners), start = self._tree, len(self.tokens)
        began = time.perf_counter()
        if sequence := owners[path[-1]][0]:
            llama_cpp.llama_memory_seq_rm(self._memory, 0, start, -1)
            llama_cpp.llama_memory_seq_cp(self._memory, sequence, 0, start, -1)
        if len(owners[0]) > 1:
            llama_cpp.llama_memory_seq_keep(self._memory, 0)
        self.seconds += time.perf_counter() - began
        self.tokens += [tokens[row] for row in path]
        if len(path) < len(tokens) and (lost := self.truncate(len(self.tokens))):
            self.feed(lost, 0)

    def truncate(self, length: int) -> list[int]:
        began = time.perf_counter()
        del self.tokens[length:]
        self._checkpoints.drop_after(length)
        held = length
        if not self._cut(length):
            # A checkpoint restores the recurrent state; the attention cache must still be cut.
            held = self._checkpoints.restore_latest()
            held = held if held and self._cut(held) else 0
        if not held:
            llama_cpp.llama_memory_clear(self._memory, False)
        lost = self.tokens[held:]
        del self.tokens[held:]
        self._checkpoints.drop_after(held)
        self.seconds += time.perf_counter() - began
        return lost

    def recover(self) -> None:
        if self.max_leaves > 1:
            llama_cpp.llama_memory_seq_keep(self._memory, 0)
        self.truncate(len(self.tokens))

    def checkpoint(self, lasting: bool) -> None:
        if self.recurrent:
            began = time.perf_counter()
            self._checkpoints.save(len(self.tokens), lasting)
            self.seconds += time.perf_counter() - began

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)

    def _cut(self, length: int) -> bool:
        """Whether the memory now holds just what the next token needs of the first `length`."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1):
            return False
        if llama_cpp.llama_memory_seq_pos_max(self._memory, 0) != length - 1:
            return False
        if self._window and not self.recurrent:
            oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, 0)
            return oldest <= max(0, length - self._window)
        return True

    def _share_prefix(self, sequence: int) -> None:
        began = time.perf_counter()
        llama_cpp.llama_memory_seq_cp(self._memory, 0, sequence, 0, -1)
        self.seconds += time.perf_counter() - began

    def _decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int,
        owners: Sequence[Sequence[int]] = (),
    ) -> Logits:
        if self._interrupt.is_set():
            raise Interrupted
        batch = self._batch.fill(tokens, positions, outputs, owners)
        began = time.perf_counter()
        status = llama_cpp.llama_decode(self._handle, batch)
        # A GPU pass has only been queued so far, and its time must include the wait.
        llama_cpp.llama_synchronize(self._handle)
        self.seconds += time.perf_counter() - began
        if status == _ABORTED:
            raise Interrupted
        if status:
            self.truncate(0)
            raise DecodeError(
                f"llama.cpp failed to decode (status {status}): {native.complaint()}. "
                "Try again with a smaller context or fewer gpu_layers."
            )
        if not outputs:
            return np.empty((0, self.vocabulary_size), np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        floats = (ctypes.c_float * (outputs * self.vocabulary_size)).from_address(address)
        return np.frombuffer(floats, np.float32).reshape(outputs, -1)
