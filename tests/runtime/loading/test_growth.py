"""How a real model's context would grow on a made-up laptop. The file has no weights."""

import dataclasses

import pytest

from localspec.backend.ffi import devices
from localspec.backend.ffi.layout import Device
from localspec.loading import hardware
from localspec.loading.growth import GrowthPlanner
from localspec.loading.load_plan import LoadPlan
from localspec.options import load_options
from tests.support import tiny
from tests.support.shapes import SHAPES, hollow_model

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    shape = SHAPES["qwen3:8b"]
    path = tmp_path_factory.mktemp("hollow") / "qwen3.gguf"
    return hollow_model(path, shape, tiny.large_vocabulary(shape.vocabulary))


@pytest.fixture
def on_a_card(qwen, monkeypatch):
    """Of the card's 7,100 MiB, 6,076 may be used. A layer takes 110, and the output 487.

    The cache of 1,024 tokens takes 144 MiB, or 77 as q8_0. The buffers take about 200.
    """

    def planner(free_gib=20, **options):
        monkeypatch.setattr(devices, "gpus", lambda: [Device("GPU", "a card", 7100 * MIB, 8 * GIB)])
        monkeypatch.setattr(hardware, "total_memory", lambda: 32 * GIB)
        monkeypatch.setattr(hardware, "available_memory", lambda: int(free_gib * GIB))
        unplaced = LoadPlan.of(qwen, None, load_options(options))
        return GrowthPlanner(unplaced, first := unplaced.placed()), first

    return planner


def outcome(plan):
    return plan.target.settings.size, plan.target.settings.kv_type, plan.target.offload.layers


def test_the_kv_cache_is_quantised_first_and_then_layers_leave_the_gpu(on_a_card):
    planner, plan = on_a_card()
    assert (outcome(plan), planner.limit(plan)) == ((8192, "f16", 37), 40_960)
    plan = planner.plans(plan, 15_000, 0)[0]
    assert outcome(plan) == (16_384, "q8_0", 37)
    assert "as q8_0" in plan.notes[0]
    plan = planner.plans(plan, 40_000, 0)[0]
    assert outcome(plan) == (40_960, "q8_0", 27)
    assert plan.notes == ("27 of 37 layers of qwen3 fit in GPU memory.",)


def test_options_that_were_given_hold(on_a_card):
    planner, plan = on_a_card(kv_type="f16")
    assert outcome(planner.plans(plan, 15_000, 0)[0]) == (16_384, "f16", 31)
    planner, plan = on_a_card(gpu_layers="all")
    assert planner.limit(plan) == 16_384
    assert planner.plans(plan, 24_000, 0) == []


def test_layers_leave_only_as_far_as_main_memory_takes_them(on_a_card):
    planner, plan = on_a_card(free_gib=1.5)
    assert 20_480 <= planner.limit(plan) < 32_768


def test_memory_that_others_have_taken_on_the_card_counts(on_a_card, monkeypatch):
    planner, plan = on_a_card()
    monkeypatch.setattr(devices, "gpus", lambda: [Device("GPU", "a card", 0, 8 * GIB)])
    grown = planner.plans(plan, 10_000, 0)[0]
    assert grown.placement.on_devices()["GPU"] <= plan.placement.on_devices()["GPU"] - GIB


def test_a_context_leaves_room_for_a_projector_that_is_not_loaded_yet(qwen, monkeypatch):
    """It takes a GiB, as does the cache of 13,000 tokens. Once loaded, that is no longer free."""
    monkeypatch.setattr(devices, "gpus", list)
    monkeypatch.setattr(hardware, "total_memory", lambda: 32 * GIB)
    monkeypatch.setattr(hardware, "available_memory", lambda: 7 * GIB)
    unplaced = LoadPlan.of(qwen, None, load_options({"kernels": "off"}))
    seeing_request = dataclasses.replace(unplaced.target.memory_request, projector=GIB)
    seeing = dataclasses.replace(
        unplaced, target=dataclasses.replace(unplaced.target, memory_request=seeing_request)
    )

    def limit(unplaced, has_projector):
        return GrowthPlanner(unplaced, plan := unplaced.placed(), lambda: has_projector).limit(plan)

    assert (limit(unplaced, False), limit(seeing, False), limit(seeing, True)) == (
        32_768,
        20_480,
        32_768,
    )
