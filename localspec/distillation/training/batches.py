"""Packs the chats into batches of equal rows."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.distillation.dataset import Example, Part

ROW_LENGTH = 512
# A chat also sees those before it in its row, at a distance of up to so many positions. The head
# thus learns to ignore far cells, which it would otherwise first meet in a long context.
_LARGEST_GAP = 8192


@dataclass(frozen=True)
class PackedBatch:
    """Arrays of shape (sequences, tokens, ...). `left` counts the later tokens of the same chat."""

    rows: NDArray[Any]
    states: NDArray[np.float16]
    positions: NDArray[np.int64]
    left: NDArray[np.int64]


def shuffled(examples: Sequence[Example], generator: random.Random) -> Iterator[Example]:
    while examples:
        yield from generator.sample(examples, len(examples))


def packed(
    examples: Iterable[Example], count: int, generator: random.Random
) -> Iterator[PackedBatch]:
    """Batches of `count` full rows. A chat that a row's end cuts goes on in the next."""
    rows = _rows(examples, generator)
    while len(batch := list(itertools.islice(rows, count))) == count:
        yield PackedBatch(*(np.stack(arrays) for arrays in zip(*batch, strict=True)))


def alone(example: Example) -> PackedBatch:
    """A whole chat, as the head meets it in use."""
    arrays = _piece(example, 0, len(example), 0)
    return PackedBatch(*(array[None] for array in arrays))


def _rows(examples: Iterable[Example], generator: random.Random) -> Iterator[list[NDArray[Any]]]:
    pieces, room = list[list[NDArray[Any]]](), ROW_LENGTH
    for example in examples:
        # All chats start with the same template, so most of them can do without it.
        start = int(np.argmax(example.rows["part"] != Part.TEMPLATE))
        start = max(0, start - 2) if generator.random() < 0.9 else 0
        while start < len(example):
            position = pieces[-1][2][-1] + generator.randint(1, _LARGEST_GAP) if pieces else 0
            end = min(len(example), start + room)
            pieces.append(_piece(example, start, end, position))
            room, start = room - (end - start), end
            if not room:
                yield [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]
                pieces, room = [], ROW_LENGTH


def _piece(example: Example, start: int, end: int, position: int) -> list[NDArray[Any]]:
    steps = np.arange(end - start)
    return [
        example.rows[start:end],
        example.states(start, end),
        position + steps,
        steps[::-1].copy(),
    ]
