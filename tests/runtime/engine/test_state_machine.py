"""Replies are started, read, left, cancelled and interrupted in any order, with too few cells."""

import contextlib
import itertools
import sys

import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

import localspec
from localspec.api.model import engine_of
from localspec.backend.kv.head_state import HeadKVState
from tests.support import heads, tiny
from tests.support.hybrids import random_hybrid
from tests.support.marks import slow_except
from tests.support.planning import EXACT, eager
from tests.support.processes import wait_until
from tests.support.texts import finished, noise

# Prompts share their starts, and two of the longest do not fit in the context together.
PROMPTS = st.builds(
    lambda stem, length, ending: noise(length, stem) + noise(3, ending),
    st.integers(0, 1),
    st.sampled_from([2, 50, 120, 190]),
    st.integers(2, 3),
)


def machine(target, draft, reference, **options):
    options = EXACT | {"context": 256, "parallel": 3} | options

    class Replies(stateful.RuleBasedStateMachine):
        replies = stateful.Bundle("replies")

        def __init__(self):
            super().__init__()
            self.model = eager(localspec.load(target, draft, **options))
            self.open, self.numbers = {}, itertools.count()

        @stateful.rule(
            target=replies,
            prompt=PROMPTS,
            most=st.sampled_from([2, 20, 60]),
            speculation=st.sampled_from(["auto", "off", 3]),
        )
        def start(self, prompt, most, speculation):
            reply = self.model.complete(prompt, seed=1, max_tokens=most, speculation=speculation)
            self.open[number := next(self.numbers)] = reply, reply.events(), prompt, most
            next(self.open[number][1])
            return number

        @stateful.rule(number=replies, count=st.integers(1, 40))
        def read(self, number, count):
            list(itertools.islice(self.open[number][1], count))

        @stateful.rule(number=stateful.consumes(replies))
        def abandon(self, number):
            del self.open[number]

        @stateful.rule(number=stateful.consumes(replies))
        def finish(self, number):
            self.check(number, whole=True)

        @stateful.rule(number=stateful.consumes(replies))
        def cancel(self, number):
            self.open[number][0].cancel()
            self.check(number, whole=False)

        @stateful.rule(number=stateful.consumes(replies), calls=st.integers(1, 300))
        def interrupt(self, number, calls):
            left = itertools.count(calls, -1)

            def strike(frame, event, argument):
                if event == "c_return" and not next(left):
                    raise KeyboardInterrupt

            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(strike)
                try:
                    self.open[number][0].text()
                finally:
                    sys.setprofile(None)
            self.check(number, whole=False)

        def check(self, number, whole):
            reply, _, prompt, most = self.open.pop(number)
            expected = reference.complete(prompt, seed=1, max_tokens=most, speculation="off")
            engine_of(reference).forget()
            tokens = finished(reply).tokens
            assert tokens == finished(expected).tokens[: None if whole else len(tokens)]

        def teardown(self):
            with self.model:
                for number in list(self.open):
                    self.check(number, whole=True)
                engine = engine_of(self.model)
                wait_until(lambda: engine.thread.wake() or not engine.scheduler.requests)
                for manager, model in zip(
                    engine.pipeline.cache_managers, engine.pipeline.models, strict=True
                ):
                    assert manager.num_free_cells == model.context.cells

    return Replies


@pytest.mark.parametrize("kind", slow_except(["llama", "gemma3", "qwen35"], "llama"))
def test_each_reply_is_a_fresh_models(load, tmp_path, kind):
    target = tiny.random_model(tmp_path / "target.gguf", kind)
    draft = tiny.random_model(tmp_path / "draft.gguf", kind, noise=0.4)
    stateful.run_state_machine_as_test(
        machine(target, draft, load(target)),
        settings=settings(max_examples=12, stateful_step_count=30),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash", "eagle3"])
def test_a_head_keeps_up_with_every_reply(load, tmp_path, monkeypatch, kind):
    def restarting(head_state, end):
        lost.extend([end] if head_state.states and end > 1 and kind != "assistant" else [])
        restart(head_state, end)

    lost, restart = [], HeadKVState.restart
    monkeypatch.setattr(HeadKVState, "restart", restarting)
    target, head = heads.random_pair(tmp_path, kind)
    stateful.run_state_machine_as_test(
        machine(target, head or "built-in", load(target)),
        settings=settings(max_examples=3, stateful_step_count=30),
    )
    assert lost == []


@pytest.mark.parametrize("grows", slow_except([True, False], True))
@pytest.mark.parametrize("kind", slow_except(["qwen35", "qwen3next", "granitehybrid"], "qwen35"))
def test_each_reply_of_a_hybrid_is_a_fresh_models(load, tmp_path, monkeypatch, kind, grows):
    monkeypatch.setattr("localspec.loading.load_plan.CONTEXTS", (64,))
    options = {} if kind == "granitehybrid" else {"kv_type": "f16", "flash_attention": None}
    target = random_hybrid(tmp_path / "target.gguf", kind)
    draft = random_hybrid(tmp_path / "draft.gguf", kind, noise=0.3)
    reference = load(target, context=512, **options)
    assert engine_of(reference).target.on_hybrid_kernels == bool(options)
    stateful.run_state_machine_as_test(
        machine(target, draft, reference, context="auto" if grows else 256, **options),
        settings=settings(max_examples=4, stateful_step_count=30),
    )
