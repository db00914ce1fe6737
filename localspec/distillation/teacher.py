"""Runs the target on many chats at once, and gives its hidden states and logits for each token."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.interface import SeqBatch
from localspec.backend.kv.hidden_states import FINAL_STATE, HiddenStateReader, States
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.step.logits import top
from localspec.distillation.chats import Tokens
from localspec.distillation.dataset import NUM_LOGITS, ROW, Part
from localspec.errors import LoadError
from localspec.interrupt import Interrupt
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.options import LoadOptions
from localspec.text.input.chat_defaults import InputProcessorWithDefaults
from localspec_registry.library import ModelName
from localspec_registry.metadata import model_arch

# The numbers of chats to decode together, and the cells of the KV cache that each of them gets.
_BATCH_SIZES, _CELLS = (32, 16, 8, 4), 448


@dataclass
class Chat:
    """A chat to decode, of at most `max_length` tokens. Its rows get the sequence id `id`."""

    id: int
    tokens: Tokens
    max_length: int


@dataclass
class _Running:
    chat: Chat
    sequence: LlamaSequence
    next: tuple[int, Part]


class Teacher:
    """A loaded target that reads the inputs of `layers`."""

    def __init__(self, model: ModelName, options: LoadOptions, layers: Sequence[int]) -> None:
        models = open_models(_plan(model, options), Interrupt())
        self._context, self.tokenizer = models.target.context, models.tokenizer
        self._models, target = models, models.plan.target
        last = model_arch.describe(Path(target.model.path)).layers
        self._reader = HiddenStateReader(
            self._context.handle, [FINAL_STATE if layer == last else layer for layer in layers]
        )
        self.cells = self._context.size
        template = self._context.weights.chat_template
        self.prompts = InputProcessorWithDefaults(
            self.tokenizer, template, self.cells, target.extra_files.defaults
        )

    def decode(self, chats: Iterator[Chat]) -> Iterator[tuple[NDArray[Any], States]]:
        """Yields the rows and the states of each pass.

        Every chat advances by one token in a pass, even in its prompt, so that each token has
        logits. With so many chats, a pass costs hardly more for each token than a prefill does.
        """
        idle = self._context.sequences[: min(self._context.settings.parallel, self._context.chunk)]
        running, waiting = list[_Running](), next(chats, None)
        while running or waiting:
            while waiting and idle and self._has_room(waiting, running):
                running.append(_Running(waiting, idle.pop(0), next(waiting.tokens)))
                waiting = next(chats, None)
            # A recurrent model's pass has its sequences in this order, whatever the batch's.
            running.sort(key=lambda each: each.sequence.seq_id)
            outputs = self._context.run([SeqBatch(r.sequence, r.next[:1], 1) for r in running])
            states = self._reader.read(len(running), len(running))
            rows = np.zeros(len(running), ROW)
            rows["logits"] = -np.inf
            for row, each, [logits] in zip(rows, list(running), outputs, strict=True):
                row["sequence"], (row["token"], row["part"]) = each.chat.id, each.next
                ids, best = top(logits, NUM_LOGITS)
                row["ids"][: len(ids)], row["logits"][: len(ids)] = ids, best - best[:1]
                try:
                    each.next = each.chat.tokens.send(logits)
                except StopIteration:
                    running.remove(each)
                    each.sequence.truncate(0)
                    idle.append(each.sequence)
            yield rows, states

    def close(self) -> None:
        self._models.resources.close()

    def _has_room(self, chat: Chat, running: Sequence[_Running]) -> bool:
        return (
            not running or sum(r.chat.max_length for r in running) + chat.max_length <= self.cells
        )


def _plan(model: ModelName, options: LoadOptions) -> LoadPlan:
    """The plan for the most chats at once that displace no layer from the GPU."""

    def plan(count: int) -> LoadPlan:
        sizes = LoadOptions(context=count * _CELLS, parallel=count)
        return dataclasses.replace(LoadPlan.of(model, None, options | sizes), sequences=count)

    def place(plan: LoadPlan) -> object:
        target = plan.placed().target
        return target.offload, target.kernels, target.settings.kv_type

    fewest = plan(_BATCH_SIZES[-1])
    for count in _BATCH_SIZES[:-1]:
        try:
            if place(larger := plan(count)) == place(fewest):
                return larger
        except LoadError:
            continue
    return fewest
