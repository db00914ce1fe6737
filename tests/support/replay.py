"""Runs the real scheduler, model runner and planner on recorded models, with a simulated clock.

A recording knows only the true path. Below a wrong draft token, a draft model is given its logits
for the same position on that path, and the target's rows are empty.
"""

import operator
from dataclasses import dataclass, field

import numpy as np

from localspec.backend.interface import MAX_BRANCHES, MAX_OUTPUTS, SeqBatch, TopKLogits
from localspec.engine.model_runner import ModelRunner
from localspec.engine.outputs import OutputQueue
from localspec.engine.request import Request
from localspec.engine.scheduler import Scheduler, SchedulerConfig
from localspec.options import request_options
from localspec.sampling.sampler import Sampler
from localspec.spec.controller import SpecController
from localspec.spec.cost_curve import CostCurve
from localspec.spec.proposers.draft_model import DraftModelProposer
from localspec.spec.proposers.ngram import NgramProposer
from localspec.spec.shapes import ShapeBucket

KEPT_LOGITS = 16
# The vocabulary of a recording that is made up.
SIZE = 5000


@dataclass(frozen=True)
class Recording:
    """`rows[model][i]` has the best ids and logits for `reply[i]`, with the target's first.

    `windows` has the smallest draft model's rows after it has seen only so much of the prompt.
    """

    kind: str
    prompt: list
    reply: list
    temperature: float
    seed: int
    vocabulary_size: int
    rows: list
    windows: dict = field(default_factory=dict)


def recorded(length, right, prompt=20, seed=0):
    """A reply that never repeats itself, and a confident draft that is `right` of the time."""
    random = np.random.default_rng(seed)
    tokens = random.permutation(SIZE - 1).tolist()
    reply = tokens[prompt : prompt + length]
    hits = random.random(length) < right
    drafts = [token if hit else SIZE - 1 for token, hit in zip(reply, hits, strict=True)]
    rows = [[([token, tokens[-1]], [3.0, 0.0]) for token in said] for said in (reply, drafts)]
    return Recording("made up", tokens[:prompt], reply, 0.0, 0, SIZE, rows)


def shaped(first, points):
    """The seconds of a pass of 1 to 32 tokens, along lines through some multiples of the first."""
    return [float(first * np.interp(n, [*points], [*points.values()])) for n in range(1, 33)]


# Up to three tokens the first shape follows llama.cpp's pull request 5625. Its plateaus end where
# llama.cpp's kernels change. Their heights, the second shape and the drafts' costs are assumptions.
_CUDA = {1: 1, 2: 1.07, 3: 1.12, 4: 1.25, 8: 1.3, 9: 1.5, 16: 1.55, 17: 1.8, 24: 1.85, 25: 2.3}
_METAL = {1: 1, 2: 1.3, 3: 1.6, 8: 1.7, 9: 2.5, 16: 2.6, 17: 3.6}
# The curves of a target whose pass takes 20 ms, of a middle draft model and of a small one.
GPUS = {
    name: [shaped(0.02 * share, points) for share in (1.0, 0.25, 0.12)]
    for name, points in (("CUDA-like", _CUDA | {32: 2.4}), ("Metal-like", _METAL | {32: 3.9}))
}
# Assumed: the seconds by which a GPU's first pass of a shape takes longer, and its second.
_NEW_SHAPE = (0.003, 0.001)


def cost(curve, tokens):
    return curve[tokens - 1] if tokens <= len(curve) else curve[-1] * tokens / len(curve)


class RecordedContext:
    """A `ModelContext` and `KVAllocator` that looks its logits up, and charges by the curve.

    `proposer` is the draft model that it serves, if any. `own` is Python's time for a step, by the
    size of this pass. A `gpu` also charges for a change of shape.
    """

    size = num_free_cells = 1 << 20
    max_tree_size, chunk, branches = MAX_OUTPUTS, 128, MAX_BRANCHES
    can_seq_rm, recurrent, recomputes, static_shapes = True, False, False, False

    def __init__(self, curve, vocabulary_size, gpu):
        self.curve, self.vocabulary_size, self.gpu = curve, vocabulary_size, gpu
        self.seconds, self.own, self.shapes = 0.0, [0.0], []
        self.proposer, self.playing = None, {}

    def run(self, parts):
        tokens = sum(map(len, parts))
        self.seconds += cost(self.curve, tokens) + self.own[min(tokens, len(self.own)) - 1]
        self.shapes.append(shape := [_shape(part) for part in parts])
        for back, seconds in enumerate(_NEW_SHAPE, start=2):
            if self.gpu and self.shapes[-back:][0] != shape:
                self.seconds += seconds
                break
        return [part.sequence.look_up(part) for part in parts]

    def reuse(self):
        """The share of the passes that had the shape of the one before."""
        return sum(map(operator.eq, self.shapes, [None, *self.shapes])) / max(1, len(self.shapes))

    def allocate(self, tokens, label, salt=None, reserved=0):
        known = (p for p in self.playing if p[:-1] == tuple(tokens[: len(p) - 1]))
        return RecordedSequence(self, *self.playing[next(known)])

    def fits(self, tokens, salt, more, beside):
        return True

    def ensure_free(self, cells):
        return True

    def free(self, sequence, finished=False):
        """Nothing is cached."""


def _shape(part):
    leaves = len(part) - len(set(part.parents)) + 1 if part.parents else 1
    return (
        len(part),
        part.outputs,
        len(part) - part.main_chain_len + 1 if part.main_chain_len else leaves,
    )


class RecordedSequence:
    num_to_recompute = 0

    def __init__(self, context, recording, rows, windows):
        self.tokens = []
        self._context, self._recording = context, recording
        self._rows = {len(recording.prompt): rows} | {int(n): each for n, each in windows.items()}

    def feed(self, tokens, outputs=1):
        return self._context.run([SeqBatch(self, tokens, outputs)])[0]

    def keep(self, path):
        self.tokens += [self._tree[index] for index in path]

    def truncate(self, length):
        del self.tokens[length:]
        return []

    def checkpoint(self, lasting, resume_points=()):
        """A recording can be cut anywhere."""

    def look_up(self, part):
        prompt, reply = self._recording.prompt, self._recording.reply
        states = self._context.proposer.states if self._context.proposer else []
        skipped = sum(state.num_skipped_tokens() for state in states if state.kv is self)
        seen = max((n for n in self._rows if n <= len(prompt) - skipped), default=min(self._rows))
        at = [len(self.tokens) + skipped - len(prompt) + 1]
        if part.parents:
            self._tree = part.tokens
            for token, parent in zip(part.tokens[1:], part.parents[1:], strict=True):
                right = at[parent] >= 0 and reply[at[parent] :][:1] == [token]
                at.append(at[parent] + 1 if right else -1)
        else:
            self.tokens += part.tokens
            at = [at[0] + len(part) - back for back in range(part.outputs, 0, -1)]
        best = np.full((len(at), 2, KEPT_LOGITS), -np.inf, np.float32)
        for row, position in zip(best, at, strict=True):
            if 0 <= position < len(reply):
                ids, logits = self._rows[seen][position]
                row[:, : len(ids)] = logits, ids
        return [TopKLogits(row, None) for row in best]


class RecordedSampler(Sampler):
    """Gives the recorded tokens, whatever rounding does to the recorded logits."""

    def __init__(self, options, recording):
        super().__init__(options, recording.vocabulary_size)
        self._reply = iter(recording.reply)

    def draw(self, logits):
        return next(self._reply)

    def walk_tree(self, logits, tokens, parents):
        return None


@dataclass(frozen=True)
class Variant:
    """`drafts` counts from the smallest. A `useless` one is as sure as ever, of other tokens."""

    speculation: int | str = "auto"
    drafts: int = 1
    lookup: bool = True
    trees: bool = True
    static_shapes: bool = True
    useless: bool = False
    counts_prefill: bool = False


class Replay:
    """A target with its drafts. `believed` is the target's curve as the planner first has it."""

    def __init__(self, curves, variant, size, believed=None, gpu=False):
        self.variant, self.target = variant, RecordedContext(curves[0], size, gpu)
        self.drafts = [RecordedContext(each, size, gpu) for each in curves[:0:-1][: variant.drafts]]
        self.target.static_shapes = gpu and variant.static_shapes
        self.target.branches = MAX_BRANCHES if variant.trees else 0
        proposers = [NgramProposer()] if variant.lookup else []
        for draft in self.drafts:
            draft.proposer = DraftModelProposer("the draft", draft, draft, self.clock, size)
            draft.proposer.curve = CostCurve([*draft.curve, 0, 0])
            draft.proposer.shape = ShapeBucket() if self.target.static_shapes else None
            proposers.append(draft.proposer)
        curve = CostCurve([*(believed or curves[0]), 0, 0])
        self.spec_controller = SpecController(self.target, curve, proposers, ())

    def clock(self):
        return self.target.seconds + sum(context.seconds for context in self.drafts)

    def steps(self, *recordings):
        """Decodes the recordings together, and gives the outputs of each step that has tokens."""
        config = SchedulerConfig(len(recordings), (), self.target.chunk, True)
        scheduler = Scheduler(config, self.target)
        runner = ModelRunner(self.target, self.spec_controller, self.clock)
        for recording in recordings:
            scheduler.add(self._request(recording))
        while scheduler.requests:
            batch = scheduler.schedule()
            scheduler.finish(batch, outputs := runner.execute(batch))
            for request, output in zip(batch.requests, outputs, strict=True):
                if output.error:
                    raise output.error
                while request.outputs.get():
                    pass
            if decoded := [output for output in outputs if output.token_ids]:
                yield decoded

    def speedups(self, recordings, own=(0.0, 0.0, 0.0)):
        """Each recording's decoding speed over plain decoding's.

        `own` is Python's time for a plain step, and with speculation for one of 1 token and of 8.
        """
        plain, idle, full = own
        self.target.own = [idle + (full - idle) * index / 7 for index in range(MAX_OUTPUTS)]
        speedups = []
        for recording in recordings:
            _, *steps = (step for [step] in self.steps(recording))
            seconds = sum(step.seconds for step in steps)
            if self.variant.counts_prefill:
                seconds += sum(step.draft_prompt_seconds for step in steps)
            # Plain decoding also has one change of shape, after the prefill.
            plain_seconds = sum(_NEW_SHAPE) if self.target.gpu else 0.0
            plain_seconds += (len(recording.reply) - 1) * (self.target.curve[0] + plain)
            speedups.append(plain_seconds / seconds)
        return speedups

    def _request(self, recording):
        prompt, size = recording.prompt, recording.vocabulary_size
        played = [(recording.rows[0], {}), *((rows, {}) for rows in recording.rows[:0:-1])]
        if self.drafts and self.variant.useless:
            wrong = [
                ([(i + size // 2) % size for i in ids], logits) for ids, logits in played[1][0]
            ]
            played[1] = wrong, {}
        elif self.drafts:
            played[1] = played[1][0], recording.windows
        for context, rows in zip((self.target, *self.drafts), played, strict=False):
            context.playing[tuple(prompt)] = recording, *rows
        given = {"temperature": recording.temperature, "seed": recording.seed}
        options = request_options(given | {"speculation": self.variant.speculation})
        sampler, length = RecordedSampler(options, recording), len(prompt) + len(recording.reply)
        return Request(list(prompt), length, options, sampler, OutputQueue(reader=self))
