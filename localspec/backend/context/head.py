"""The context of a trained head, which drafts from its target's hidden states."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.backend.context.handle import DRAFT_TOP_K, ContextHandle
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_OUTPUTS, Outputs
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.batch import StateBatch, grouped
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.hidden_states import HiddenStateReader, States
from localspec.backend.model.head_spec import HEAD_SPECS
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError

# The tokens of a batch. llama.cpp reserves logits for all of them if the head has an encoder.
BATCH = 64
_ENCODER_BATCH = 32
_DEFAULT_BLOCK_SIZE = 16


@dataclass(slots=True)
class HeadBatch:
    """One sequence's part of a head's forward pass: tokens, hidden states or both, from `start`."""

    head_state: HeadKVState
    start: int
    tokens: Sequence[int]
    states: Sequence[States]
    outputs: int

    def __len__(self) -> int:
        return max(len(self.tokens), len(self.states))


def cells(target_cells: int, parallel: int) -> int:
    """The size of a head's KV cache: its target's, plus draft tokens and recomputed positions."""
    return target_cells + 256 + parallel * MAX_OUTPUTS


class HeadContext:
    """The llama.cpp context of a draft head. It must be closed before its target's.

    It gives each of the target's sequences a `HeadKVState`. Its forward passes are short, and are
    never aborted.

    A block head drafts up to `block` positions in one forward pass. The first of them gives no
    draft token unless the head is `anchored`. A head that `rates_itself` also predicts each draft
    token's probability of acceptance.
    """

    recurrent = False

    def __init__(
        self,
        target: LlamaContext,
        weights: LlamaModel,
        settings: ContextSettings,
        kind: str,
        rates_itself: bool = False,
    ) -> None:
        self.kind, self.rates_itself, self.target = kind, rates_itself, target
        self.head_spec = head_spec = HEAD_SPECS[kind]
        self.size, self.static_shapes = target.size, weights.offloaded
        self.block = int(weights.metadata("dflash.block_size") or _DEFAULT_BLOCK_SIZE)
        self.anchored = (
            kind == "dspark" and weights.metadata("dflash.sample_from_anchor") != "false"
        )
        # llama.cpp does not read this key from a head that leaves the tokens' texts to its target.
        self.mask = int(weights.metadata("tokenizer.ggml.mask_token_id") or 0)
        self.candidates: int = llama_cpp.llama_model_dflash_selector_top_k(weights.handle)
        if not head_spec.cached:
            settings = dataclasses.replace(target.settings, flash_attention=target.flash_attention)
        sizes = ContextParams(weights, settings)
        self.flash_attention = sizes.flash_attention
        # A head may borrow the target's matrices, which only our kernels can read once packed.
        kernels = weights.kernels or target.weights.kernels
        prunes_vocab = kernels and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if prunes_vocab else None
        with contextlib.ExitStack() as resources:
            params = self._params(sizes, BATCH, cells(target.cells, settings.parallel))
            top_k = 0 if head_spec.lattice else DRAFT_TOP_K
            self._handle = ContextHandle(
                weights, params, target.pool, kernels, self.draft_vocab, top_k
            )
            resources.callback(self._handle.close)
            if head_spec.encodes:
                # llama.cpp reuses only a context's last graph, so the encoder gets its own context.
                params = self._params(sizes, _ENCODER_BATCH, _ENCODER_BATCH)
                self._encoder = ContextHandle(weights, params, target.pool, kernels)
                resources.callback(self._encoder.close)
                self._encoded = HiddenStateReader(self._encoder.handle, masked=True)
            self._resources = resources.pop_all()
        handle = self._handle.handle
        if not head_spec.paired:
            llama_cpp.llama_set_causal_attn(
                handle, weights.metadata("dflash.attention.causal") == "true"
            )
        self._hidden_states = HiddenStateReader(handle, masked=not head_spec.all_states)
        count = llama_cpp.llama_model_target_layer_ids_n(weights.handle)
        layers = llama_cpp.llama_model_target_layer_ids(weights.handle)[:count] if count else []
        target.hidden_reader = hidden_reader = HiddenStateReader(
            target.handle, layers, masked=not head_spec.cached
        )
        self._width = self._hidden_states.width if head_spec.paired else hidden_reader.width
        self._batch = StateBatch(BATCH, self._width)
        self._features = StateBatch(_ENCODER_BATCH if head_spec.encodes else 0, hidden_reader.width)
        self.head_states = [
            HeadKVState(
                handle, sequence.seq_id, head_spec, hidden_reader.width, self.feed, sizes.layout
            )
            for sequence in target.sequences
        ]
        for sequence, head_state in zip(target.sequences, self.head_states, strict=True):
            sequence.head_state = head_state

    def run(self, parts: Sequence[HeadBatch]) -> Iterator[tuple[Outputs, States]]:
        """Yields each part's logits and hidden states. Logits are valid until the next item."""
        for group in grouped(parts, BATCH):
            self._batch.clear()
            for part in group:
                count, seq_id = len(part), part.head_state.seq_id
                part.head_state.occupy(part.start, count)
                step = 1 if self.head_spec.cached else 0
                self._batch.put(part.tokens, part.states, seq_id, part.start, part.outputs, step)
            self._handle.run(self._batch.sealed())
            wanted = sum(part.outputs for part in group)
            logits = self._handle.outputs(wanted)
            hidden_states = self._hidden_states.read(
                sum(len(part.tokens) for part in group), wanted
            )
            for part in group:
                count = part.outputs if self._hidden_states.masked else len(part.tokens)
                yield logits[: part.outputs], hidden_states[:count]
                logits, hidden_states = logits[part.outputs :], hidden_states[count:]

    def feed(self, head_states: Sequence[HeadKVState]) -> None:
        """Prefills the head with the waiting states, except one whose next token is unknown."""
        parts, paired, shift = [], self.head_spec.paired, 1 - self.head_spec.lead
        try:
            for head_state in head_states:
                token_ids = self.target.sequences[head_state.seq_id].tokens
                end = head_state.end - 1 if paired else head_state.end
                for start in range(head_state.fed, end, BATCH):
                    stop, first = min(start + BATCH, end), head_state.end - len(head_state.states)
                    tokens = token_ids[start + shift : stop + shift] if paired else ()
                    states = self.encode(head_state.states[start - first : stop - first])
                    parts.append(HeadBatch(head_state, start, tokens, states, 0))
            for part, _ in zip(parts, self.run(parts), strict=True):
                part.head_state.fed = part.start + len(part)
        except DecodeError:
            # A request must not fail because of its head, which may never draft for it.
            for head_state in head_states:
                head_state.restart(head_state.end)

    def encode(self, states: Sequence[States]) -> Sequence[States]:
        """Maps the target's hidden states to the head's input."""
        if not self.head_spec.encodes:
            return states
        encoded: list[States] = []
        for start in range(0, len(states), _ENCODER_BATCH):
            count = len(piece := states[start : start + _ENCODER_BATCH])
            self._features.clear()
            self._features.put((), piece, 0, 0, count)
            self._encoder.run(self._features.sealed(), encodes=True)
            encoded.extend(self._encoded.read(count, count))
        return encoded

    def timer(self, rows: int) -> float:
        """Times one drafting pass, in seconds. The first sequence must be empty, and stays so."""
        began, head_state = time.perf_counter(), self.head_states[0]
        states = [np.ones(self._width, np.float32)] * rows
        if self.head_spec.paired:
            passes = [
                HeadBatch(
                    head_state, 0, [0] * rows, states, rows if self.head_spec.all_logits else 1
                )
            ]
        else:
            block = [self.mask] * min(rows, self.block)
            outputs = 0 if self.head_spec.lattice else len(block)
            passes = [
                HeadBatch(head_state, 0, (), states[:1], 0),
                HeadBatch(head_state, 1, block, (), outputs),
            ]
        for part in passes:
            list(self.run([part]))
        head_state.restart(0)
        return time.perf_counter() - began

    def passes(self) -> tuple[int, int]:
        return self._handle.passes()

    def close(self) -> None:
        self.target.hidden_reader = None
        for sequence in self.target.sequences:
            sequence.head_state = None
        self.head_states.clear()
        self._resources.close()

    def _params(self, sizes: ContextParams, rows: int, size: int) -> Any:
        params = sizes.params()
        params.ctx_other, params.n_rs_seq = self.target.handle, 0
        params.n_seq_max, params.n_batch, params.n_ubatch = len(self.target.sequences), rows, rows
        if self.head_spec.nextn:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        if self.head_spec.cached:
            params.n_ctx, params.swa_full = size, True
        return params
