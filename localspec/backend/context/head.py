"""The context of a trained head, which drafts from its target's hidden states."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.backend.context.batch import StateBatch, grouped
from localspec.backend.context.handle import DRAFT_TOP_K, ContextHandle
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_ROWS, Outputs
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.hidden_states import HiddenStateReader, States
from localspec.backend.model.head_spec import HEAD_SPECS
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError

# The rows of a pass. llama.cpp reserves logits for all of them if the head has an encoder.
BATCH = 64
_ENCODED = 32
_USUAL_BLOCK = 16


@dataclass(slots=True)
class HeadBatch:
    """One text's part of a head's pass: tokens, states or both, at the positions from `start`."""

    head_state: HeadKVState
    start: int
    tokens: Sequence[int]
    states: Sequence[States]
    outputs: int

    def __len__(self) -> int:
        return max(len(self.tokens), len(self.states))


def cells(target_cells: int, parallel: int) -> int:
    """A head holds what its target does, and its guesses, and a few rows that it ran again."""
    return target_cells + 256 + parallel * MAX_ROWS


class HeadContext:
    """Gives each of the target's slots a `HeadKVState`. It must be closed before the target.

    Its passes are short, and run to their end. A head of blocks has up to `block` rows in one, of
    which the first guesses nothing unless it is `anchored`. One that `rates_itself` states the
    chance of each guess.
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
        self.block = int(weights.metadata("dflash.block_size") or _USUAL_BLOCK)
        self.anchored = (
            kind == "dspark" and weights.metadata("dflash.sample_from_anchor") != "false"
        )
        # llama.cpp does not read this key from a head that leaves the tokens' texts to its target.
        self.mask = int(weights.metadata("tokenizer.ggml.mask_token_id") or 0)
        self.candidates: int = llama_cpp.llama_model_dflash_selector_top_k(weights.handle)
        if not head_spec.cached:
            settings = dataclasses.replace(target.settings, flash_attention=target.flash_attention)
        dimensions = ContextParams(weights, settings)
        self.flash_attention = dimensions.flash_attention
        # A head may borrow the target's matrices, which only our kernels can read once packed.
        ours = weights.kernels or target.weights.kernels
        narrow = ours and not weights.offloaded
        self.draft_vocab = DraftVocab(weights.vocabulary_size) if narrow else None
        with contextlib.ExitStack() as resources:
            params = self._params(dimensions, BATCH, cells(target.cells, settings.parallel))
            leaders = 0 if head_spec.lattice else DRAFT_TOP_K
            self._runner = ContextHandle(
                weights, params, target.pool, ours, self.draft_vocab, leaders
            )
            resources.callback(self._runner.close)
            if head_spec.encodes:
                # In a context of its own, neither graph displaces the other.
                params = self._params(dimensions, _ENCODED, _ENCODED)
                self._encoder = ContextHandle(weights, params, target.pool, ours)
                resources.callback(self._encoder.close)
                self._encoded = HiddenStateReader(self._encoder.handle, masked=True)
            self._resources = resources.pop_all()
        handle = self._runner.handle
        if not head_spec.paired:
            llama_cpp.llama_set_causal_attn(
                handle, weights.metadata("dflash.attention.causal") == "true"
            )
        self._own = HiddenStateReader(handle, masked=not head_spec.all_states)
        count = llama_cpp.llama_model_target_layer_ids_n(weights.handle)
        layers = llama_cpp.llama_model_target_layer_ids(weights.handle)[:count] if count else []
        target.hidden_reader = hidden_reader = HiddenStateReader(
            target.handle, layers, masked=not head_spec.cached
        )
        self._width = self._own.width if head_spec.paired else hidden_reader.width
        self._batch = StateBatch(BATCH, self._width)
        self._features = StateBatch(_ENCODED if head_spec.encodes else 0, hidden_reader.width)
        self.head_states = [
            HeadKVState(
                handle, slot.sequence, head_spec, hidden_reader.width, self.feed, dimensions.layout
            )
            for slot in target.slots
        ]
        for slot, head_state in zip(target.slots, self.head_states, strict=True):
            slot.head_state = head_state

    def run(self, parts: Sequence[HeadBatch]) -> Iterator[tuple[Outputs, States]]:
        """Each part's logits and the head's own states. Logits are valid until the next item."""
        for group in grouped(parts, BATCH):
            self._batch.clear()
            for part in group:
                count, sequence = len(part), part.head_state.sequence
                part.head_state.occupy(part.start, count)
                positions = range(part.start, part.start + count)
                where = positions if self.head_spec.cached else [part.start] * count
                self._batch.put(part.tokens, part.states, where, sequence, part.outputs)
            self._runner.run(self._batch.sealed())
            wanted = sum(part.outputs for part in group)
            logits = self._runner.outputs(wanted)
            own = self._own.read(sum(len(part.tokens) for part in group), wanted)
            for part in group:
                count = part.outputs if self._own.masked else len(part.tokens)
                yield logits[: part.outputs], own[:count]
                logits, own = logits[part.outputs :], own[count:]

    def feed(self, head_states: Sequence[HeadKVState]) -> None:
        """Has the head read the waiting states, but for one whose next token is not yet known."""
        parts, paired, shift = [], self.head_spec.paired, 1 - self.head_spec.lead
        try:
            for head_state in head_states:
                text, end = self.target.slots[head_state.sequence].tokens, head_state.end - paired
                for start in range(head_state.fed, end, BATCH):
                    stop, first = min(start + BATCH, end), head_state.end - len(head_state.states)
                    tokens = text[start + shift : stop + shift] if paired else ()
                    states = self.encode(head_state.states[start - first : stop - first])
                    parts.append(HeadBatch(head_state, start, tokens, states, 0))
            for part, _ in zip(parts, self.run(parts), strict=True):
                part.head_state.fed = part.start + len(part)
        except DecodeError:
            # A text that may never be drafted for must not fail for its head's sake.
            for head_state in head_states:
                head_state.restart(head_state.end)

    def encode(self, states: Sequence[States]) -> Sequence[States]:
        """The target's states as the head's rows take them."""
        if not self.head_spec.encodes:
            return states
        encoded: list[States] = []
        for start in range(0, len(states), _ENCODED):
            count = len(piece := states[start : start + _ENCODED])
            self._features.clear()
            self._features.put((), piece, range(count), 0, count)
            self._encoder.run(self._features.sealed(), encodes=True)
            encoded.extend(self._encoded.read(count, count))
        return encoded

    def timer(self, rows: int) -> float:
        """The seconds of a drafting pass. Finds the first slot empty and leaves it so."""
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
        return self._runner.passes()

    def close(self) -> None:
        self.target.hidden_reader = None
        for slot in self.target.slots:
            slot.head_state = None
        self.head_states.clear()
        self._resources.close()

    def _params(self, dimensions: ContextParams, rows: int, size: int) -> Any:
        params = dimensions.params()
        params.ctx_other, params.n_rs_seq = self.target.handle, 0
        params.n_seq_max, params.n_batch, params.n_ubatch = len(self.target.slots), rows, rows
        if self.head_spec.nextn:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        if self.head_spec.cached:
            params.n_ctx, params.swa_full = size, True
        return params
