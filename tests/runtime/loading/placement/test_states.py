"""A hybrid's recurrent states get the memory that the rest of its plan leaves."""

import dataclasses
import re

import pytest

from localspec.api import plan_report
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.interrupt import Interrupt
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.loading.placement.search import Machine
from localspec.options import load_options
from tests.support import rules, tiny

GIB = 1 << 30
OPTIONS = {"kernels": "off", "threads": 1, "gpu_reserve": 0}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A target, and a head with a block of 16."""
    return rules.pair(
        tmp_path_factory.mktemp("hybrid"), "dflash", "qwen35", keys={"block_size": 16}
    )


@pytest.fixture(scope="module")
def unplaced(hybrid):
    return LoadPlan.of(*hybrid, load_options(OPTIONS))


def card(free):
    return Machine((Device("GPU", "a card", free, free),), 32 * GIB, 26 * GIB, 0)


def main_memory(free):
    return Machine((), 32 * GIB, free, 0, kept_free=0)


def counts(plan):
    return plan.target.settings.parallel, plan.target.settings.rollback_tokens


def test_the_chain_follows_the_drafter(hybrid, tmp_path):
    def planned(target, draft):
        plan = LoadPlan.of(target, draft, load_options(OPTIONS))
        return counts(dataclasses.replace(plan, machine=main_memory(26 * GIB)).placed())

    assert [planned(hybrid[0], draft) for draft in (*hybrid, None)] == [(1, 7), (1, 15), (1, 5)]
    assert planned(rules.pair(tmp_path, "mtp")[0], "built-in") == (1, 7)


def test_sequences_share_the_outputs_of_a_pass(unplaced):
    plans = (dataclasses.replace(unplaced, machine=card(GIB), sequences=n) for n in (2, 4, 16))
    assert [counts(plan.placed()) for plan in plans] == [(2, 15), (4, 9), (16, 3)]


@pytest.mark.parametrize("machine", [card, main_memory])
def test_chains_give_way_and_then_sequences_before_anything_else(unplaced, machine):
    def taken(plan):
        return plan.placement.on_devices()["GPU"] or plan.placement.host

    def within(free):
        return dataclasses.replace(unplaced, machine=machine(free), sequences=2).placed()

    roomy = within(GIB)
    least = taken(unplaced.placed_with_fewest_states(machine(GIB)))
    seen = []
    for step in range(29):
        plan = within(free := least + (taken(roomy) - least) * step // 28 + 64)
        assert taken(plan) <= free
        assert (plan.target.where, plan.head) == (roomy.target.where, roomy.head)
        assert plan.target.settings.size == roomy.target.settings.size
        told = any(f"at most {counts(plan)[1]} draft tokens" in note for note in plan.notes)
        assert told == (counts(plan)[1] < 15)
        seen.append(counts(plan))
    assert seen == sorted(seen)
    assert set(seen) == {(1, n) for n in range(3, 7)} | {(2, n) for n in range(3, 16)}


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("kind", ["qwen35", "mamba"])
def test_the_states_take_what_was_planned(tmp_path, kind, kernels):
    path = tiny.random_model(tmp_path / "m.gguf", kind, layers=8)
    options = load_options(OPTIONS | {"kernels": kernels, "gpu_layers": 0})
    models = open_models(LoadPlan.of(path, None, options), Interrupt())
    with models.resources:
        for sequences, tokens in ((1, 15), (3, 3), (4, 9)):
            plan = models.plan.target.with_states(sequences, tokens)
            with native.logged() as log:
                LlamaContext(models.target.weights, plan.settings).close()
            [made] = re.findall(r"RS buffer size = +([\d.]+)", "".join(log))
            planned = plan.memory_request.estimate.state_bytes / 2**20
            assert planned == pytest.approx(float(made), abs=0.015)


def test_the_states_follow_the_kernels_that_the_model_ends_on(tmp_path, monkeypatch):
    def states_of(plan):
        return plan.target.memory_request.estimate.kv_spec.states

    def planned(machine, **options):
        plan = LoadPlan.of(path, None, load_options(options))
        return dataclasses.replace(plan, machine=machine).placed()

    shape = {"head": 64, "metadata": {"qwen35.rope.dimension_sections": [12, 10, 10, 0]}}
    path = tiny.random_model(tmp_path / "m.gguf", "qwen35", **shape)
    ours, unpacked = (planned(main_memory(free), gpu_layers=0) for free in (GIB, 0))
    assert (bool(ours.target.kernels), unpacked.target.kernels) == (True, None)
    assert (states_of(ours).count, states_of(unpacked).count) == (3, 4)
    monkeypatch.setattr(devices, "gpus", lambda: list(card(0).devices))
    assert [states_of(planned(card(free))).count for free in (0, 2 * GIB)] == [3, 6]
    # Our kernels decline a convolution in half precision, and the context is made again for ggml.
    on_ggml = states_of(planned(main_memory(GIB), gpu_layers=0, kernels="off"))
    path = tiny.random_model(tmp_path / "declined.gguf", "qwen35", dtype="f2", **shape)
    declined = states_of(planned(main_memory(GIB), gpu_layers=0))
    assert (declined.count, declined.size) == (on_ggml.count, on_ggml.size)


def test_show_has_the_states(hybrid, files):
    report = plan_report.report(hybrid[0], OPTIONS | {"draft": hybrid[1], "gpu_layers": 0})
    assert (report["states"]["rollback_tokens"], report["states"]["most_replies"]) == (15, 4)
    assert 0 < report["states"]["bytes"] < report["models"][0]["cache_bytes"]
    assert plan_report.report(files["target"], {})["states"] is None
