"""The scheduler on plain data, with no model."""

from types import SimpleNamespace

import pytest

from localspec.backend.interface import MAX_OUTPUTS
from localspec.engine.outputs import OutputQueue, StepOutput
from localspec.engine.request import Request, Status
from localspec.engine.scheduler import Scheduler, SchedulerConfig

END = 0


class Cells:
    """An allocator that caches nothing."""

    def __init__(self, cells):
        self.cells, self.held = cells, {}

    @property
    def num_free_cells(self):
        return self.cells - sum(len(kv.tokens) for kv in self.held.values())

    def fits(self, tokens, salt, more, beside):
        return sum(len(kv.tokens) for kv in beside) + len(tokens) + more <= self.cells

    def allocate(self, tokens, label, salt, reserved):
        kv = SimpleNamespace(tokens=[])
        self.held[id(kv)] = kv
        return kv

    def ensure_free(self, cells):
        assert cells <= self.num_free_cells

    def free(self, kv, finished):
        del self.held[id(kv)]


class Engine:
    """Plays the model runner, and a reader for each request."""

    def __init__(self, parallel=4, cells=10**6, can_seq_rm=True):
        config = SchedulerConfig(parallel, {END}, 128, can_seq_rm)
        self.scheduler, self.read = Scheduler(config, Cells(cells)), {}

    def add(self, prompt, reply, first=None, speculation="auto"):
        tokens = [first or 2 + len(self.read)] * prompt
        options = {"cache_salt": None, "speculation": speculation}
        request = Request(tokens, prompt + reply, options, None, OutputQueue(self))
        self.scheduler.add(request)
        self.read[request] = []
        return request

    def step(self, token=1, reads=True):
        batch, outputs = self.scheduler.schedule(), []
        counts = [1] * len(batch.decodes) + [chunk.num_tokens for chunk in batch.prefills]
        for request, count in zip(batch.requests, counts, strict=True):
            request.kv.tokens += request.token_ids[request.num_computed_tokens :][:count]
            samples = request.num_remaining and not request.num_uncomputed_tokens
            outputs.append(StepOutput(token_ids=[token] if samples else []))
        self.scheduler.finish(batch, outputs)
        for request in batch.requests:
            while reads and (output := request.outputs.get()):
                self.read[request].append(output)
        return batch

    def run(self):
        return [self.step() for _ in iter(lambda: bool(self.scheduler.requests), False)]


def sizes(batch):
    return [chunk.num_tokens for chunk in batch.prefills]


def test_a_request_goes_from_waiting_to_finished():
    engine = Engine()
    request, statuses = engine.add(200, 3), [Status.WAITING]
    while statuses[-1] is not Status.FINISHED:
        engine.step()
        statuses.append(request.status)
    assert [each.name for each in statuses] == ["WAITING", "PREFILL", *["DECODE"] * 2, "FINISHED"]
    assert [each.finish_reason for each in engine.read[request]] == [None] * 4 + ["length"]
    assert engine.scheduler.allocator.held == {}


def test_an_end_token_stops_a_request_even_at_its_limit():
    engine = Engine()
    request = engine.add(5, 1)
    engine.step(END)
    assert engine.read[request][-1].finish_reason == "stop"


def test_a_request_without_a_reply_ends_with_its_prefill():
    engine = Engine()
    request = engine.add(200, 0)
    assert list(map(sizes, engine.run())) == [[128], [72]]
    assert (engine.read[request][-1].finish_reason, len(request.token_ids)) == ("length", 200)


def test_chunks_are_smaller_beside_decoding_and_go_to_the_shortest_prompt_first():
    engine = Engine()
    engine.add(5, 9)
    engine.step()
    long, short = engine.add(500, 1), engine.add(20, 1)
    chunks = [(chunk.request, chunk.num_tokens) for chunk in engine.step().prefills]
    assert chunks == [(short, 20), (long, 12)]


def test_a_model_that_cannot_be_cut_gets_checkpoints_before_the_end_of_a_prompt():
    engine, done, checkpoints = Engine(can_seq_rm=False), 0, []
    engine.add(700, 1)
    for [chunk] in (batch.prefills for batch in engine.run()):
        checkpoints += [done] if chunk.checkpoint else []
        done += chunk.num_tokens
    assert checkpoints == [0, 512, 604, 688]


@pytest.mark.parametrize(
    ("requests", "settings", "budget"),
    [
        (2, {}, MAX_OUTPUTS - 2),
        (1, {"cells": 20}, 9),
    ],
)
def test_the_budget_of_draft_tokens(requests, settings, budget):
    engine = Engine(**settings)
    for _ in range(requests):
        engine.add(10, 5)
    engine.step()
    assert engine.step().max_draft_tokens == budget


def test_no_cells_are_freed_for_a_request_that_does_not_speculate():
    engine = Engine()
    engine.add(10, 5, speculation="off")
    engine.step()
    assert engine.step().max_draft_tokens == 0


def test_a_request_waits_for_its_reader_and_then_gives_up_its_place():
    engine = Engine(parallel=1)
    unread = engine.add(5, 100)
    assert [len(engine.step(reads=False).requests) for _ in range(5)] == [1, 1, 1, 0, 0]
    other = engine.add(5, 100)
    assert (engine.step().requests, unread.status) == ([other], Status.WAITING)


def test_an_aborted_request_is_dropped():
    engine = Engine()
    request = engine.add(5, 100)
    engine.step()
    request.outputs.abort()
    assert (engine.step().requests, request.status, request.kv) == ([], Status.FINISHED, None)


def test_a_short_request_waits_for_one_time_slice():
    engine = Engine(parallel=1)
    engine.add(5, 500)
    short = engine.add(5, 1)
    assert [short in batch.requests for batch in engine.run()].index(True) == 32


def test_the_latest_request_is_preempted_when_the_cells_run_out():
    engine = Engine(cells=100)
    first, second = engine.add(10, 60), engine.add(10, 60)
    steps = [batch.requests for batch in engine.run()]
    assert steps[:42] == [[first, second]] * 41 + [[first]]
    assert len(first.token_ids) == len(second.token_ids) == 70


def test_a_request_waits_for_a_prefix_that_another_is_prefilling():
    engine = Engine()
    first, second = engine.add(300, 2, first=7), engine.add(300, 2, first=7)
    assert [engine.step().requests for _ in range(4)] == [[first]] * 3 + [[first, second]]


def test_only_a_few_of_a_crowd_take_turns():
    engine, most = Engine(), 0
    requests = [engine.add(500, 40) for _ in range(36)]
    while engine.scheduler.requests:
        engine.step()
        most = max(most, sum(bool(engine.read[each]) for each in engine.scheduler.requests))
    assert 4 < most <= 12
    assert {len(request.token_ids) for request in requests} == {540}


def test_a_step_does_not_look_at_a_long_queue(monkeypatch):
    engine, looked = Engine(), []
    for _ in range(1000):
        engine.add(5, 8)
    monkeypatch.setattr(OutputQueue, "aborted", property(looked.append))
    assert len(engine.step().requests) == 4
    assert len(looked) == 12
