"""How a budget is divided into phases."""

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import localspec
from localspec.distillation.phases import PhaseReport, Stopwatch
from localspec.distillation.state import GENERATION_SHARE, RunState, run_folder
from tests.support.distilling import in_child, lowered_priority


def phases(state, budget, longest_generation):
    made = []
    while phase := state.next_phase(budget, can_train=bool(state.generation_seconds)):
        stage, seconds = phase
        seconds = min(seconds, longest_generation) if stage == "generate" else seconds
        state = state.after(stage, PhaseReport(seconds))
        made.append(stage)
    return state, made


@given(st.floats(60, 50_000), st.floats(0, 5000), st.floats(100, 1e6))
def test_a_budget_is_spent_in_its_shares_and_ends_with_training(more, earlier, until_disk_is_full):
    budget = earlier + more
    state, made = phases(RunState([], earlier_seconds=earlier), budget, until_disk_is_full)
    assert state.seconds == pytest.approx(budget, abs=2)
    assert state.generation_seconds == pytest.approx(GENERATION_SHARE * more, abs=15)
    assert (made[0], made[-1]) == ("generate", "train")


def test_a_long_run_shows_an_early_result():
    assert phases(RunState([]), 7200, 1e9)[1] == ["generate", "train"] * 2


def test_a_smaller_budget_than_was_spent_ends_the_run():
    assert RunState([], generation_seconds=300, training_seconds=200).next_phase(60, True) is None


def test_the_time_that_a_machine_sleeps_does_not_count():
    stopwatch = Stopwatch(iter([0, 5, 30_000, 30_005]).__next__)
    assert [stopwatch.read() for _ in range(3)] == [5, 305, 310]


def test_one_model_is_distilled_by_one_run_at_a_time():
    with run_folder("a"), run_folder("b"), pytest.raises(localspec.DistillError, match="already"):
        run_folder("a").__enter__()


def test_a_child_can_lower_its_priority():
    assert in_child(lowered_priority) == getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 19)
