"""What is asked of a llama.cpp context, and the sizes and parameters that follow from that."""

from dataclasses import dataclass

from localspec.backend import kernels
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_BRANCHES, MAX_ROWS
from localspec.backend.kv.state_layout import GGML_TYPES, StateLayout
from localspec.backend.model.llama_model import LlamaModel

# Each undoable row costs a hybrid model one more copy of its recurrent state.
_UNDOABLE_ROWS = 5
# Slots for finished texts, beside those of the replies in progress.
_IDLE_SLOTS = 8
_TWO_WAY_ROWS = 512
_MROPES = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)


@dataclass(frozen=True)
class ContextSettings:
    """If `windowed`, sliding-window layers keep only about a window for each slot.

    If it `has_projector`, the model has a projector.
    """

    size: int
    threads: int
    kv_type: str
    flash_attention: bool | None
    verifies: bool
    parallel: int
    windowed: bool = False
    has_projector: bool = False


class ContextParams:
    """The first `slots` sequences hold texts, and the `spare` ones the branches of trees."""

    def __init__(self, weights: LlamaModel, settings: ContextSettings) -> None:
        self._settings, self._recurrent = settings, weights.recurrent
        self.can_seq_rm = not (weights.recurrent or weights.window)
        # A GPU pass cannot be interrupted but is quick; a recurrent one must not be.
        self.chunk = 512 if weights.offloaded else 48 if weights.recurrent else 128
        # The cells of Gemma's images all attend to each other, and so must be in one pass.
        non_causal = settings.has_projector and weights.architecture.startswith("gemma")
        self.batch = max(self.chunk, _TWO_WAY_ROWS * non_causal)
        self.flash_attention = _flash_attention(settings, weights)
        self.slots = settings.parallel + (_IDLE_SLOTS if self.can_seq_rm else 0)
        # llama.cpp gives a window-sized cache a window for every sequence. And it reuses no cell
        # that a branch shares, so a tree would find that cache full.
        forks = settings.verifies and not (weights.recurrent or settings.windowed)
        branches = MAX_BRANCHES if forks else 0
        self.branch_seq_ids = range(self.slots, self.slots + branches)
        self.layout = StateLayout(
            settings.kv_type,
            transposed=self.flash_attention is False,
            head_size=weights.head_sizes()[0],
            sliding_window=weights.window > 0,
            mrope=llama_cpp.llama_model_rope_type(weights.handle) in _MROPES,
        )

    def params(self) -> llama_cpp.llama_context_params:
        settings = self._settings
        params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
        # llama.cpp shrinks its batch to the context, and aborts on a larger one.
        params.n_ctx = max(settings.size, self.batch)
        params.n_batch = params.n_ubatch = self.batch
        params.n_outputs_max = MAX_ROWS
        params.n_seq_max = self.branch_seq_ids.stop
        params.n_rs_seq = _UNDOABLE_ROWS if settings.verifies and self._recurrent else 0
        params.n_threads = params.n_threads_batch = settings.threads
        params.type_k = params.type_v = GGML_TYPES[settings.kv_type]
        params.flash_attn_type = {None: -1, False: 0, True: 1}[self.flash_attention]
        params.kv_unified = True
        params.swa_full = not settings.windowed
        return params


def _flash_attention(settings: ContextSettings, weights: LlamaModel) -> bool | None:
    """None leaves it to llama.cpp, which would turn it off on finding that our kernels take it."""
    if settings.flash_attention is not None:
        return settings.flash_attention
    needed = settings.kv_type.startswith("q")
    ours = weights.kernels and weights.attends_on_cpu
    if ours and (needed or kernels.supports_attention(weights.head_sizes(), settings.kv_type)):
        return True
    # llama.cpp's own CPU kernel for it is slow on few rows.
    return None if needed or weights.offloaded else False
