"""The settings of a llama.cpp context, and the sizes and parameters that follow from them."""

from dataclasses import dataclass

from localspec.backend import kernels
from localspec.backend.context.rollback import SPARE_IDS, Rollback
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_BRANCHES, MAX_OUTPUTS
from localspec.backend.kv import hybrid_kernels
from localspec.backend.kv.state_layout import GGML_TYPES, StateLayout
from localspec.backend.model.llama_model import LlamaModel
from localspec_registry.metadata import graphs

# Sequences that keep finished prompts cached, beside those of the running requests.
_IDLE_SEQUENCES = 8
_NON_CAUSAL_BATCH = 512
_MROPES = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)


@dataclass(frozen=True)
class ContextSettings:
    """The settings that a context is made with.

    A context that `verifies` is a target's, and any other is a draft's. If `windowed`,
    sliding-window layers keep only about one window for each sequence. Where llama.cpp undoes a
    recurrent model's tokens, each of the `rollback_tokens` costs each sequence one more state.
    """

    size: int
    threads: int
    kv_type: str
    flash_attention: bool | None
    verifies: bool
    parallel: int
    windowed: bool = False
    has_projector: bool = False
    rollback_tokens: int = 5


class ContextParams:
    """The sizes that follow from a model and its settings.

    The first `sequences` ids are for requests, and `branch_seq_ids` for the branches of draft
    trees. A prompt is prefilled `chunk` tokens at a time, and `batch` is llama.cpp's `n_batch`.
    A recurrent target has a `rollback`, which may need `spare_seq_ids`. With `hybrid_kernels`, its
    recurrent layers run on our kernels, which `only_ggml` rules out.
    """

    def __init__(
        self, weights: LlamaModel, settings: ContextSettings, only_ggml: bool = False
    ) -> None:
        self._settings = settings
        self.can_seq_rm = not (weights.recurrent or weights.window)
        # A GPU's forward pass cannot be aborted, but is quick. A recurrent model's must not be
        # aborted, so it is kept short.
        self.chunk = 48 if weights.recurrent else 128
        if weights.offloaded:
            self.chunk = 512
        # The tokens of a Gemma image all attend to each other, and so must be in one batch.
        non_causal = settings.has_projector and weights.architecture.startswith("gemma")
        self.batch = max(self.chunk, _NON_CAUSAL_BATCH) if non_causal else self.chunk
        self.flash_attention = _flash_attention(settings, weights)
        self.sequences = settings.parallel + (_IDLE_SEQUENCES if self.can_seq_rm else 0)
        # llama.cpp gives a window-sized cache a window for every sequence. And it reuses no cell
        # that a branch shares, so a tree would find that cache full.
        allows_trees = settings.verifies and not (weights.recurrent or settings.windowed)
        branches = MAX_BRANCHES if allows_trees else 0
        self.branch_seq_ids = range(self.sequences, self.sequences + branches)
        self.hybrid_kernels = not only_ggml and _suits_hybrid_kernels(weights, settings)
        self.rollback: Rollback | None = None
        if settings.verifies and weights.recurrent:
            self.rollback = Rollback.REPLAY if self.hybrid_kernels else _ggml_rollback(weights)
        spares = SPARE_IDS.get(self.rollback, 0) if self.rollback else 0
        self.spare_seq_ids = range(self.branch_seq_ids.stop, self.branch_seq_ids.stop + spares)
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
        params.n_seq_max = self.spare_seq_ids.stop
        # It also reserves an output for each sequence, and aborts if it may not.
        params.n_outputs_max = max(MAX_OUTPUTS, params.n_seq_max)
        params.n_rs_seq = settings.rollback_tokens if self.rollback is Rollback.SNAPSHOTS else 0
        params.n_threads = params.n_threads_batch = settings.threads
        params.type_k = params.type_v = GGML_TYPES[settings.kv_type]
        params.flash_attn_type = {None: -1, False: 0, True: 1}[self.flash_attention]
        params.kv_unified = True
        params.swa_full = not settings.windowed
        return params


def _suits_hybrid_kernels(weights: LlamaModel, settings: ContextSettings) -> bool:
    return (
        bool(weights.kernels)
        and weights.architecture in hybrid_kernels.ARCHITECTURES
        and not (weights.offloaded or weights.window)
        and settings.flash_attention is not False
        and kernels.supports_attention(weights.head_sizes(), settings.kv_type)
    )


def _ggml_rollback(weights: LlamaModel) -> Rollback:
    return Rollback.SNAPSHOTS if weights.architecture in graphs.SNAPSHOTS else Rollback.RECOMPUTE


def _flash_attention(settings: ContextSettings, weights: LlamaModel) -> bool | None:
    """Whether to use flash attention. None leaves the choice to llama.cpp.

    Its automatic choice turns flash attention off when it finds that our kernels compute it.
    """
    if settings.flash_attention is not None:
        return settings.flash_attention
    is_required = settings.kv_type.startswith("q")
    on_our_kernels = weights.kernels and weights.attends_on_cpu
    if on_our_kernels and (
        is_required or kernels.supports_attention(weights.head_sizes(), settings.kv_type)
    ):
        return True
    # llama.cpp's own CPU kernel for it is slow on few tokens.
    return None if is_required or weights.offloaded else False
