"""The context of a trained head, which drafts from its target's hidden states."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.backend.context.handle import DRAFT_TOP_K, ContextHandle
from localspec.backend.context.injector import FeatureInjector
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_OUTPUTS, Outputs
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.batch import StateBatch, grouped
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.hidden_states import FINAL_STATE, HiddenStateReader, States
from localspec.backend.model.head_spec import head_spec_of
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError

# The tokens of a batch. llama.cpp reserves logits for all of them if the head has an encoder.
BATCH = 64
_ENCODER_BATCH = 32
_DEFAULT_BLOCK_SIZE = 16


@dataclass(slots=True)
class HeadBatch:
    """One sequence's part of a head's forward pass: tokens, hidden states or both, from `start`.

    Of several MTP layers, the one at index `layer` drafts. A part without outputs fills them all.
    """

    head_state: HeadKVState
    start: int
    tokens: Sequence[int]
    states: Sequence[States]
    outputs: int
    layer: int = 0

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
    token's probability of acceptance. An MTP head may have several `layers`, each of which is
    trained for the draft token at its own depth.
    """

    def __init__(
        self,
        target: LlamaContext,
        weights: LlamaModel,
        settings: ContextSettings,
        kind: str,
        rates_itself: bool = False,
    ) -> None:
        self.kind, self.rates_itself, self.target = kind, rates_itself, target
        self.head_spec = head_spec = head_spec_of(kind, weights.architecture)
        self.layers = llama_cpp.llama_model_n_layer_nextn(weights.handle) if kind == "mtp" else 1
        self.size, self.static_shapes = target.size, weights.offloaded
        self.block = int(weights.metadata("dflash.block_size") or _DEFAULT_BLOCK_SIZE)
        self.anchored = (
            kind == "dspark" and weights.metadata("dflash.sample_from_anchor") != "false"
        )
        # llama.cpp does not read this key from a head that leaves the tokens' texts to its target.
        self.mask = int(weights.metadata("tokenizer.ggml.mask_token_id") or 0)
        self.candidates: int = llama_cpp.llama_model_dflash_selector_top_k(weights.handle) or int(
            weights.metadata("lilicorr.candidate_topk") or 0
        )
        if not head_spec.cached:
            settings = dataclasses.replace(target.settings, flash_attention=target.flash_attention)
        sizes = ContextParams(weights, settings)
        self.flash_attention = sizes.flash_attention
        # A head may borrow the target's matrices, which only our kernels can read once packed.
        kernels = weights.kernels or target.weights.kernels
        prunes_vocab = kernels and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if prunes_vocab else None
        target.hidden_reader = hidden_reader = HiddenStateReader(
            target.handle, self._target_layers(weights), masked=not head_spec.cached
        )
        # A transposed cache would be copied one number of each token at a time.
        injects = self.static_shapes and not (head_spec.paired or sizes.layout.transposed)
        self._injector: FeatureInjector | None = None
        with contextlib.ExitStack() as resources:
            resources.callback(setattr, target, "hidden_reader", None)
            size = cells(target.cells, settings.parallel)
            params = self._params(sizes, BATCH, size, len(target.sequences) + injects)
            top_k = 0 if head_spec.lattice or head_spec.hybrid else DRAFT_TOP_K
            self._handle = ContextHandle(
                weights, params, target.pool, kernels, self.draft_vocab, top_k
            )
            resources.callback(self._handle.close)
            if head_spec.encodes or head_spec.reads_anchor:
                # llama.cpp reuses only a context's last graph, so the encoder gets its own context.
                params = self._params(sizes, _ENCODER_BATCH, _ENCODER_BATCH)
                self._encoder = ContextHandle(weights, params, target.pool, kernels)
                resources.callback(self._encoder.close)
                self._encoded = HiddenStateReader(self._encoder.handle, masked=True)
            if injects:
                rows = min(self.block + 1, BATCH)
                own = ContextHandle(weights, self._params(sizes, rows, rows), target.pool, kernels)
                resources.callback(own.close)
                spare_seq_id = len(target.sequences)
                self._injector = FeatureInjector(
                    own, self._handle, spare_seq_id, sizes.layout, rows, hidden_reader.width
                )
            self._resources = resources.pop_all()
        handle = self._handle.handle
        if not head_spec.paired:
            llama_cpp.llama_set_causal_attn(
                handle, weights.metadata("dflash.attention.causal") == "true"
            )
        self._hidden_states = HiddenStateReader(handle, masked=not head_spec.all_states)
        self._width = self._hidden_states.width if head_spec.paired else hidden_reader.width
        self._batch = StateBatch(BATCH, self._width)
        self._drafting_batch = (
            StateBatch(BATCH, self._hidden_states.width) if head_spec.reads_anchor else self._batch
        )
        encodes = head_spec.encodes or head_spec.reads_anchor
        self._features = StateBatch(_ENCODER_BATCH if encodes else 0, hidden_reader.width)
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
        by_layer = (list(same) for _, same in itertools.groupby(parts, lambda part: part.layer))
        for group in (group for same in by_layer for group in grouped(same, BATCH)):
            wanted = sum(part.outputs for part in group)
            for layer in [group[0].layer] if wanted else range(self.layers):
                self._decode(group, layer)
            logits = self._handle.outputs(wanted)
            hidden_states = self._hidden_states.read(
                sum(len(part.tokens) for part in group), wanted
            )
            for part in group:
                count = part.outputs if self._hidden_states.masked else len(part.tokens)
                yield logits[: part.outputs], hidden_states[:count]
                logits, hidden_states = logits[part.outputs :], hidden_states[count:]

    def _decode(self, group: Sequence[HeadBatch], layer: int) -> None:
        """The layers of an MTP head share their cells, so each pass frees and takes them again."""
        batch = self._drafting_batch if group[0].tokens else self._batch
        batch.clear()
        for part in group:
            part.head_state.occupy(part.start, len(part))
            step = 1 if self.head_spec.cached else 0
            seq_id = part.head_state.seq_id
            batch.put(part.tokens, part.states, seq_id, part.start, part.outputs, step)
        if self.layers > 1:
            llama_cpp.llama_set_nextn_layer_offset(self._handle.handle, layer)
        if self.draft_vocab and self.head_spec.all_logits:
            # Its graph would compute logits for every token of a prefill, most of a pass's cost.
            self.draft_vocab.fills_cache[0] = not any(part.outputs for part in group)
        self._handle.run(batch.sealed())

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
                    states = self.inputs(head_state.states[start - first : stop - first])
                    parts.append(HeadBatch(head_state, start, tokens, states, 0))
            self._prefill(parts)
        except DecodeError:
            # A request must not fail because of its head, which may never draft for it.
            for head_state in head_states:
                head_state.restart(head_state.end)

    def _prefill(self, parts: Sequence[HeadBatch]) -> None:
        if self._injector and all(len(part) <= self._injector.rows for part in parts):
            for part in parts:
                part.head_state.occupy(part.start, len(part))
                self._injector.inject(part.states, part.head_state.seq_id, part.start)
                part.head_state.fed = part.start + len(part)
            return
        for part, _ in zip(parts, self.run(parts), strict=True):
            part.head_state.fed = part.start + len(part)

    def block_batch(self, head_state: HeadKVState, token: int, size: int) -> HeadBatch:
        """The pass of a block head after the sequence's last `token`."""
        tokens, reads_anchor = [token] + [self.mask] * (size - 1), self.head_spec.reads_anchor
        anchors = [*self._encode(head_state.states[-1:])] * size if reads_anchor else []
        outputs = 0 if self.head_spec.lattice else size
        return HeadBatch(head_state, head_state.end, tokens, anchors, outputs)

    def inputs(self, states: Sequence[States]) -> Sequence[States]:
        """Maps the target's hidden states to the head's input."""
        return self._encode(states) if self.head_spec.encodes else states

    def _encode(self, states: Sequence[States]) -> Sequence[States]:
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
            outputs = rows if self.head_spec.all_logits else 1
            part = HeadBatch(head_state, 0, [0] * rows, states, outputs)
        else:
            head_state.add(0, states[0][None])
            self._prefill([HeadBatch(head_state, 0, (), states[:1], 0)])
            size = self.block if self.head_spec.reads_anchor else min(rows, self.block)
            part = self.block_batch(head_state, self.mask, size)
        list(self.run([part]))
        head_state.restart(0)
        return time.perf_counter() - began

    def passes(self) -> tuple[int, int]:
        """The passes that draft or inject, and those that reused the graph of the one before."""
        handles = [self._handle, *([self._injector.context] if self._injector else [])]
        made, reused = zip(*(handle.passes() for handle in handles), strict=True)
        return sum(made), sum(reused)

    def close(self) -> None:
        for sequence in self.target.sequences:
            sequence.head_state = None
        self.head_states.clear()
        self._resources.close()

    def _target_layers(self, weights: LlamaModel) -> list[int]:
        """EAGLE-3 names the target's final state as the layer after its last."""
        count = llama_cpp.llama_model_target_layer_ids_n(weights.handle)
        layers = llama_cpp.llama_model_target_layer_ids(weights.handle)[:count] if count else []
        last = llama_cpp.llama_model_n_layer(self.target.weights.handle)
        return [FINAL_STATE if self.kind == "eagle3" and n == last else n for n in layers]

    def _params(self, sizes: ContextParams, rows: int, size: int, sequences: int = 1) -> Any:
        params = sizes.params()
        params.ctx_other, params.n_rs_seq = self.target.handle, 0
        params.n_seq_max, params.n_batch, params.n_ubatch = sequences, rows, rows
        if self.head_spec.nextn:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        if self.head_spec.cached:
            params.n_ctx, params.swa_full = size, True
        return params
