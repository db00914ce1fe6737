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


def test_a_smaller_budget_must_leave_time_to_learn_from_the_newest_data():
    state = RunState([]).with_task(7200, "")
    for stage, seconds in ("generate", 300), ("train", 400), ("generate", 2000):
        state = state.after(stage, PhaseReport(seconds))
    for budget in 60, 2700, 3199:
        with pytest.raises(localspec.DistillError, match=r"45 of its 120 minutes\. Give it 54 or"):
            state.with_task(budget, "")
    assert phases(state.with_task(3200, ""), 3200, 1e9)[1] == ["train"]


def test_a_run_that_has_overrun_its_budget_still_resumes():
    state = RunState([]).with_task(100, "").after("train", PhaseReport(130))
    assert state.with_task(100, "").next_phase(100, True) is None


def test_other_texts_of_the_users_are_answered_from_their_start():
    state = RunState([]).with_task(100, "a").after("generate", PhaseReport(9, prompts=6))
    assert [state.with_task(100, given).answered for given in "ab"] == [6, 0]


def test_the_time_that_a_machine_sleeps_does_not_count():
    stopwatch = Stopwatch(iter([0, 5, 30_000, 30_005]).__next__)
    assert [stopwatch.read() for _ in range(3)] == [5, 305, 310]


def test_one_model_is_distilled_by_one_run_at_a_time():
    with run_folder("a"), run_folder("b"), pytest.raises(localspec.DistillError, match="already"):
        run_folder("a").__enter__()


def test_a_child_can_lower_its_priority():
    assert in_child(lowered_priority) == getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 19)
