"""Real passes of generated models, whose outputs are replaced by a recording of real ones.

The times are thus real, and the guesses and verdicts are those of the recorded pair. As in
`benchmarks.replay`, a draft below a wrong guess gets its logits for that position on the true path.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import llama_cpp
import numpy as np

import localspec
from benchmarks import recording
from benchmarks.gpu import internals
from benchmarks.gpu.workplace import recording_path
from tests.support import tiny

# Recorded logits are lifted above all random ones. Where a sample is drawn, the recorded token
# must also lead by more than any noise.
_LIFT, _GREEDY_LEAD, _SAMPLED_LEAD = 100.0, 0.01, 30.0


@dataclass(frozen=True)
class Take:
    """A recording in a generated vocabulary. `rows` has the target's and the smallest draft's."""

    prompt: list[int]
    reply: list[int]
    rows: list[list[tuple[np.ndarray, np.ndarray]]]


def takes(small: bool) -> list[Take]:
    word = itertools.count(len(tiny.vocabulary()))
    renumbered = defaultdict[int, int](word.__next__)

    def words(ids: list[int]) -> list[int]:
        return [renumbered[each] for each in ids]

    recorded = [take for take in recording.load(recording_path()) if len(take.reply) > 1]
    count, length = (2, 24) if small else (None, None)
    return [
        Take(
            words(take.prompt),
            words(take.reply[:length]),
            [
                [
                    (np.array(words(ids)), _LIFT + np.float32(logits))
                    for ids, logits in said[:length]
                ]
                for said in (take.rows[0], take.rows[-1])
            ],
        )
        for take in recorded[:count]
    ]


@dataclass
class Tally:
    """From a reply's first token to its last. `outside` is the time outside llama.cpp's passes.

    `passes` and `reused` have the target's count and the draft's.
    """

    tokens: int
    rows: int
    seconds: float
    outside: float
    passes: np.ndarray
    reused: np.ndarray


class Player:
    """Without `drafts` the draft keeps its own random guesses, which are useless."""

    def __init__(self, drafts: bool) -> None:
        self._drafts = drafts
        self._take: Take | None = None
        self._inside = self._editing = 0.0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The model must be loaded within this."""
        names = "llama_decode", "llama_synchronize"
        timed = {name: self._timed(getattr(llama_cpp, name)) for name in names}
        with mock.patch.multiple(llama_cpp, **timed), internals.after_passes(self._edit):
            yield

    def play(self, model: localspec.Model, take: Take, **options: object) -> Tally:
        self._model, self._contexts = model, internals.contexts(model)
        self._lead = _SAMPLED_LEAD if options["temperature"] else _GREEDY_LEAD
        self._take, self._marks = take, []
        reply = internals.reply_to(model, take.prompt, max_tokens=len(take.reply), **options)
        reply.text()
        self._take = None
        if reply.tokens != take.reply:
            raise AssertionError(f"The reply is {reply.tokens}, but {take.reply} was recorded.")
        seconds, inside, *counts = np.subtract(self._marks[-1], self._marks[0])
        rows = reply.stats.drafted + reply.stats.steps - 1
        passes, reused = np.reshape([*counts, 0, 0][:4], (2, 2)).T
        return Tally(len(take.reply) - 1, rows, seconds, seconds - inside, passes, reused)

    def _timed(self, function):
        def timed(*arguments):
            began, result = time.perf_counter(), function(*arguments)
            self._inside += time.perf_counter() - began
            return result

        return timed

    def _edit(self, context, positions: list[int], outputs) -> None:
        """Its own time is left out of the tally."""
        began, take = time.perf_counter(), self._take
        if not (take and positions):
            return
        is_target = context is self._contexts[0]
        if is_target:
            counts = (count for each in self._contexts for count in each.passes())
            self._marks.append([began - self._editing, self._inside, *counts])
        shift = 1 - len(take.prompt) + (0 if is_target else internals.skipped(self._model))
        for row, position in enumerate(positions):
            if (is_target or self._drafts) and 0 <= (at := position + shift) < len(take.reply):
                ids, logits = take.rows[not is_target][at]
                if is_target:
                    logits = np.where(ids == take.reply[at], logits[0] + self._lead, logits)
                internals.overwrite(outputs, row, ids, logits)
        self._editing += time.perf_counter() - began


def total(tallies: list[Tally]) -> Tally:
    return Tally(*map(sum, zip(*(vars(tally).values() for tally in tallies), strict=True)))
