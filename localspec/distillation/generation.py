"""The phase in which the target writes chats, and its hidden states go to a new shard."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from localspec.distillation.chats import MAX_REPLY, ChatWriter
from localspec.distillation.dataset import HELD_OUT, Dataset, Part
from localspec.distillation.phases import Phase, PhaseReport, Stopwatch
from localspec.distillation.teacher import Chat, Teacher
from localspec.errors import ContextError, TemplateError
from localspec.options import request_options
from localspec.text.input.messages import Message
from localspec_registry.metadata import model_arch

# So many chats have at least about so many tokens in their replies.
_HELD_OUT_CHATS, _HELD_OUT_TOKENS = 32, 3000
_SAVE_SECONDS = 10.0
# More replies to one prompt would be much alike.
_MOST_REPLIES = 3
# A longer prompt of the user's loses its middle.
_MOST_GIVEN_TOKENS, _KEPT_START = 1024, 256


@dataclass(frozen=True)
class Generation:
    """A phase that writes at most `max_bytes` to `shard`.

    It goes on for up to `most_seconds` if the held-out chats have not reached their replies.
    Up to half of its chats answer the user's `prompts` and `chats`, of which earlier phases have
    `answered` so many.
    """

    phase: Phase
    shard: str
    max_bytes: int
    most_seconds: float
    prompts: Sequence[list[Message]]
    chats: Sequence[list[Message]]
    answered: int
    seed: int


def run(task: Generation, report: Callable[[PhaseReport], object]) -> None:
    phase, stopwatch = task.phase, Stopwatch(task.phase.clock)
    dataset = Dataset(phase.folder, 3 * model_arch.describe(phase.path).width)
    teacher = Teacher(phase.model, phase.options, phase.layers)
    source = _ChatSource(task, teacher, dataset)
    tokens, tested, saved_at = 0, dataset.held_out_tokens(), 0.0
    room, counted = task.max_bytes, [0, 0]
    with dataset.writer(task.shard) as training, dataset.writer(HELD_OUT) as held_out:
        for rows, states in teacher.decode(source.chats()):
            apart = np.isin(rows["sequence"], source.held_out)
            training.append(rows[~apart], states[~apart])
            held_out.append(rows[apart], states[apart])
            tokens, seconds = tokens + int(np.sum(~apart)), stopwatch.read()
            tested += int(np.sum(rows["part"][apart] == Part.REPLY))
            room -= len(rows) * dataset.row_bytes
            limit = phase.seconds if 3 * tested >= _HELD_OUT_TOKENS else task.most_seconds
            is_last = seconds >= limit or room < len(rows) * dataset.row_bytes
            # The count of the user's texts is saved before the data have any more of them.
            if saved := is_last or seconds - saved_at > _SAVE_SECONDS or source.answered != counted:
                saved_at, counted = seconds, list(source.answered)
            report(PhaseReport(seconds, saved, tokens, counted[0], counted[1]))
            if is_last:
                break


class _ChatSource:
    """Chats without end. The ids in `held_out` are of those that the head is only tested on."""

    def __init__(self, task: Generation, teacher: Teacher, dataset: Dataset) -> None:
        self._task, self._teacher, self._random = task, teacher, random.Random(task.seed)
        earlier = (
            example.tokens(Part.PROMPT)
            for shard in (HELD_OUT, *dataset.shards())
            for example in dataset.examples(shard)
        )
        self._writer = ChatWriter(teacher.prompts, teacher.tokenizer, self._random, earlier)
        # The end of a phase may have cut some of them short.
        self._lacking = round(_HELD_OUT_CHATS * (1 - dataset.held_out_tokens() / _HELD_OUT_TOKENS))
        self.held_out = np.empty(0, np.uint64)
        self.answered = [0, 0]

    def chats(self) -> Iterator[Chat]:
        given = self._given_chats()
        for number in itertools.count():
            chat = Chat(self._new_id(), self._writer.own_chat(), self._writer.max_length)
            if number % 2 and len(self.held_out) < self._lacking:
                self.held_out = np.append(self.held_out, np.uint64(chat.id))
            yield chat
            yield from itertools.islice(given, 1)

    def _given_chats(self) -> Iterator[Chat]:
        kinds = enumerate((self._task.prompts, self._task.chats))
        order = [(kind, messages) for kind, listed in kinds for messages in listed]
        random.Random(0).shuffle(order)
        options = request_options({"truncate": True})
        for kind, messages in (order * _MOST_REPLIES)[self._task.answered :]:
            # A chat that another model began may not suit this one's template.
            with contextlib.suppress(ContextError, TemplateError):
                tokens = self._teacher.prompts.chat(messages, MAX_REPLY, options).tokens
                if (excess := len(tokens) - _MOST_GIVEN_TOKENS) > 0:
                    tokens = tokens[:_KEPT_START] + tokens[_KEPT_START + excess :]
                self.answered[kind] += 1
                yield Chat(self._new_id(), self._writer.given_chat(tokens), len(tokens) + MAX_REPLY)

    def _new_id(self) -> int:
        return self._random.randrange(1, 2**63)
