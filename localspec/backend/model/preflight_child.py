"""The sandboxed side of `preflight.py`: loads a model's files on the CPU, and may run a token."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp, mtmd
from localspec.backend.model.adapters import Adapters
from localspec.backend.model.head_spec import HEAD_SPECS
from localspec.errors import LoadError


@dataclass
class Preflight:
    """One test load. A head takes hidden states of at most `state_width` floats."""

    path: Path
    threads: int
    computes: bool
    adapters: Sequence[Path] = ()
    projector: Path | None = None
    head: Path | None = None
    head_kind: str = ""
    state_width: int = 0

    def run(self) -> None:
        """Stops at the first thing that llama.cpp refuses, which the real load will report."""
        with contextlib.suppress(LoadError), contextlib.ExitStack() as self._resources:
            model, adapters = self._load(self.path, mtp=self.head == self.path), Adapters()
            adapters.load(model, self.path.name, self.adapters)
            if self.projector:
                self._load_projector(self.projector, model)
            context = self._make_context(model)
            adapters.apply(context)
            if self.computes and not llama_cpp.llama_model_has_encoder(model):
                llama_cpp.llama_decode(context, _batch(1))
            if self.head:
                if self.head != self.path:
                    model = self._load(self.head, mtp=self.head_kind == "mtp")
                self._run_head(self._make_context(model, target=context))

    def _load(self, path: Path, mtp: bool) -> Any:
        mode = llama_cpp.LLAMA_LOAD_MODE_MMAP if self.computes else llama_cpp.LLAMA_LOAD_MODE_NONE
        model = native.load_on_cpu(
            path, use_extra_bufts=False, no_alloc=not self.computes, load_mode=mode, load_mtp=mtp
        )
        return self._hold(model, llama_cpp.llama_model_free)

    def _make_context(self, model: Any, target: Any = None) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = 256, 32, 32
        params.n_threads = params.n_threads_batch = self.threads
        params.ctx_other = target
        if target and HEAD_SPECS[self.head_kind].nextn:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        return self._hold(llama_cpp.llama_init_from_model(model, params), llama_cpp.llama_free)

    def _run_head(self, context: Any) -> None:
        """Runs each of the head's graphs, since each has tensors that no other uses."""
        if not self.computes:
            return
        spec, state = HEAD_SPECS[self.head_kind], (ctypes.c_float * self.state_width)()
        llama_cpp.llama_set_embeddings_nextn(context, True, False)
        if spec.encodes or spec.reads_anchor:
            llama_cpp.llama_encode(context, _batch(0, state))
        for batch in [_batch(1, state)] if spec.paired else [_batch(0, state), _batch(2)]:
            llama_cpp.llama_decode(context, batch)

    def _load_projector(self, path: Path, model: Any) -> None:
        """mtmd's warm-up builds a graph, and computes nothing."""
        library = mtmd()
        library.mtmd_helper_log_set(native.log, None)
        params = library.mtmd_context_params_default()
        params.use_gpu = params.print_timings = False
        self._hold(library.mtmd_init_from_file(os.fsencode(path), model, params), library.mtmd_free)

    def _hold(self, handle: Any, free: Any) -> Any:
        if not handle:
            raise LoadError(native.last_error())
        self._resources.callback(free, handle)
        return handle


def _batch(tokens: int, state: Any = None) -> Any:
    """A batch of zeros. One with no tokens has a single state, and M-RoPE's four positions."""
    zeros = (ctypes.c_int32 * 4)()
    if tokens:
        return llama_cpp.llama_batch(n_tokens=tokens, token=zeros, embd=state)
    return llama_cpp.llama_batch(n_tokens=1, embd=state, pos=zeros)
