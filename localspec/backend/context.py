"""A llama.cpp context and its passes, each over the rows of one text or several."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from localspec.backend import devices, kernels, native
from localspec.backend.batch import Batch
from localspec.backend.binding import llama_cpp
from localspec.backend.cells import Cells
from localspec.backend.kernels.shortlist import Shortlist
from localspec.backend.leaders import DeviceTop
from localspec.backend.settings import ContextSettings, Dimensions
from localspec.backend.slot import LlamaSlot
from localspec.backend.spares import Spares
from localspec.backend.threads import ThreadPool
from localspec.backend.weights import Weights
from localspec.errors import DecodeError, LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec.passes.context import MAX_ROWS, Outputs, Rows

_ABORTED = 2
# For so long, the look at the file after one pass of a reply also serves before its next.
_FRESH_SECONDS = 0.1
# The best logits that a GPU picks from each row: the largest usual top-k, and enough for a draft.
_TARGET_LEADERS, _DRAFT_LEADERS = 64, 16
# ggml asks whether to abort after every operation. `strlen` of the interrupt's buffer answers
# that without waiting for the GIL.
_IS_INTERRUPTED = ctypes.cast(
    ctypes.CDLL("msvcrt" if os.name == "nt" else None).strlen, llama_cpp.ggml_abort_callback
)


def _device_top(weights: Weights, params: Any, verifies: bool) -> DeviceTop | None:
    """In unified memory a copy is cheap. A recurrent model's pass may be several graphs."""
    if not weights.offloaded or weights.recurrent or os.environ.get("LOCALSPEC_WHOLE_LOGITS"):
        return None
    library = kernels.own_library()
    if isinstance(library, kernels.Absent) or any(gpu.unified for gpu in devices.gpus()):
        return None
    count = min(_TARGET_LEADERS if verifies else _DRAFT_LEADERS, weights.vocabulary_size)
    return DeviceTop(library, params, count, weights)


class LlamaContext:
    """The `Context` of real models. All its `slots` draw on one pool of `cells`.

    Only a cuttable model's slots can share cells. Without `ignores_idle`, every pass also pays for
    the cells of the texts that are not in it.
    """

    def __init__(self, weights: Weights, settings: ContextSettings) -> None:
        dimensions = Dimensions(weights, settings)
        self.recurrent, self.cuttable = weights.recurrent, dimensions.cuttable
        self.chunk, self.branches = dimensions.chunk, len(dimensions.spare)
        # A draft is padded by going back, which takes a recurrent one to its last checkpoint.
        self.steady = weights.offloaded and (settings.verifies or not weights.recurrent)
        self.flash_attention = dimensions.flash_attention
        self.ignores_idle = self.flash_attention is not False
        ours = weights.kernels
        # A wrong guess costs only time, so a draft need not look at every token.
        narrow = ours and not settings.verifies and not weights.offloaded
        self.shortlist = Shortlist(weights.vocabulary_size) if narrow else None
        with contextlib.ExitStack() as resources:
            # Between a GPU's layers, the CPU's work comes in many short graphs.
            pool = ThreadPool(settings.threads, polls=weights.offloaded)
            resources.callback(pool.close)
            params = dimensions.params()
            self._top = _device_top(weights, params, settings.verifies)
            if self._top:
                resources.callback(self._top.close)
            opening = (
                ours.opening(pool.handle, self.shortlist) if ours else contextlib.nullcontext()
            )
            with native.logged() as log, opening:
                handle = llama_cpp.llama_init_from_model(weights.handle, params)
            if not handle:
                raise LoadError(
                    f"Cannot make a context of {settings.size} tokens for {weights.path.name}: "
                    f"{native.complaint(log)}. Try a smaller context or another kv_type."
                )
            resources.callback(llama_cpp.llama_free, handle)
            pool.attach(handle)
            self._resources = resources.pop_all()
        self._handle, self._file, self._links = handle, weights.file, weights.links
        self._batch = Batch(self.chunk, 1 + self.branches)
        self._spares = Spares(Cells(handle), dimensions.spare, self.cuttable)
        self._passes, self._checked = 0, 0.0
        self._interrupt = Interrupt()
        undoable = llama_cpp.llama_n_rs_seq(handle)
        self.max_rows = min(1 + undoable if self.recurrent else MAX_ROWS, settings.size)
        self.size = settings.size
        self.cells: int = llama_cpp.llama_n_ctx(handle)
        self.vocabulary_size = weights.vocabulary_size
        window = 0 if self.recurrent else weights.window
        self.slots = [
            LlamaSlot(handle, n, self.run, self._spares, self.cuttable, window, self._links)
            for n in range(dimensions.slots)
        ]

    def watch(self, interrupt: Interrupt) -> None:
        """Makes passes raise `Interrupted` once this flag is set."""
        if interrupt is self._interrupt:
            return
        if not self.recurrent:
            address = ctypes.c_void_p(ctypes.addressof(interrupt.buffer))
            llama_cpp.llama_set_abort_callback(self._handle, _IS_INTERRUPTED, address)
        self._interrupt, self._checked = interrupt, 0.0

    def run(self, parts: Sequence[Rows]) -> list[Outputs]:
        logits: list[Outputs] = []
        self._spares.begin_pass()
        for group in self._groups(parts):
            logits = [np.array(view, np.float32) for view in logits]
            try:
                outputs = self._decode(group)
            except BaseException:
                for part in parts:
                    part.slot.truncate(len(part.slot.tokens))
                raise
            for part in group:
                logits.append(outputs[: part.outputs])
                outputs = outputs[part.outputs :]
        return logits

    def passes(self) -> tuple[int, int]:
        """How many it has run, and how many of those reused the graph of the one before."""
        return self._passes, llama_cpp.llama_perf_context(self._handle).n_reused

    def close(self) -> None:
        self.slots.clear()
        self._resources.close()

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

    def _decode(self, parts: Sequence[Rows]) -> Outputs:
        if self._interrupt.is_set():
            raise Interrupted
        first = parts[0]
        while len(first.tokens) > self.chunk:
            count = min(self.chunk, len(first.tokens) - first.outputs)
            self._decode([Rows(first.slot, first.tokens[:count], 0)])
            parts = [first := Rows(first.slot, first.tokens[count:], first.outputs)]
        # A system call lets another thread take the GIL, which it had better do during the pass.
        if time.perf_counter() - self._checked > _FRESH_SECONDS:
            self._file.require_unchanged()
        self._links.require_alive()
        self._batch.clear()
        for part in parts:
            assert isinstance(part.slot, LlamaSlot)
            self._batch.add(part.tokens, *part.slot.place(part), part.outputs)
        self._passes += 1
        status = llama_cpp.llama_decode(self._handle, self._batch.native)
        # A GPU pass has only been queued so far, and its time must include the wait.
        llama_cpp.llama_synchronize(self._handle)
        self._links.require_alive()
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
        self._checked = time.perf_counter()
        outputs = self._outputs(sum(part.outputs for part in parts))
        for part in parts:
            part.slot.tokens += () if part.parents else part.tokens
        return outputs

    def _outputs(self, rows: int) -> Outputs:
        if not rows:
            return np.empty((0, self.vocabulary_size), np.float32)
        if self._top:
            return self._top.read(rows)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        floats = (ctypes.c_float * (rows * self.vocabulary_size)).from_address(address)
        return np.frombuffer(floats, np.float32).reshape(rows, -1)
