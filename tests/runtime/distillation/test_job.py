"""Whole runs, on a model that counts. The clock advances by steps of work."""

import collections
import os
import shutil

import pytest

import localspec
from localspec.distillation import phases, verdict
from localspec.distillation.dataset import Dataset
from localspec.distillation.state import RunState, runs_folder
from localspec.loading import hardware
from localspec.options import load_options
from localspec.text.input.messages import messages_of
from localspec_registry import library
from localspec_registry.library import index
from localspec_registry.metadata.header import read_header
from tests.support import rules, tiny
from tests.support.distilling import installed_head, job, needs_torch
from tests.support.systems import is_private

pytestmark = [needs_torch, pytest.mark.timeout(1200)]


class Stop(Exception):
    pass


@pytest.fixture(autouse=True)
def usual_priority(monkeypatch):
    """Beside other tests, a child of low priority would hardly run."""
    monkeypatch.setattr(phases, "LOW_PRIORITY", False)


@pytest.fixture
def base(tmp_path):
    """Installs the model `counter`. Gives a head for it that is right, and is not installed."""
    target, head = rules.pair(tmp_path, "eagle3")
    index.add("counter", target, "imported")
    return head


@pytest.fixture
def winning(monkeypatch):
    monkeypatch.setattr(verdict, "speedup", lambda *_: 1.5)


def ffn_width(head):
    """A new head's would be 256."""
    return read_header(head.path).number("eagle3.feed_forward_length")


def saved_state():
    [folder] = runs_folder().glob("*/")
    return RunState.read(folder), folder


def test_a_head_learns_the_rule_through_an_interruption_and_then_drafts(base, winning, load):
    def stop_in_training(progress):
        if progress.message.startswith("training") and saved_state()[0].training_seconds > 50:
            raise Stop

    with pytest.raises(Stop):
        job("counter", 480, stop_in_training).run([], [])
    stopped, folder = saved_state()
    assert is_private(folder.parent)
    head = job("counter", 480).run([], [])
    record = head.record
    assert record.curve[: len(stopped.curve)] == stopped.curve
    assert (record.curve[0][1] < 0.05, record.acceptance > 0.9) == (True, True)
    assert record.minutes == pytest.approx(8, abs=0.1)
    assert (head.name, record.prompts, record.chats, folder.exists()) == (
        "counter-distilled",
        0,
        0,
        False,
    )

    model = load("counter", "auto")
    reply = model.complete(rules.prompt(), temperature=0, max_tokens=200, speculation=3)
    assert reply.text() == rules.text(rules.PROMPT_WORDS, 200)
    assert (model.drafts, reply.stats.acceptance_rate > 0.8) == ([head.name], True)
    assert job("counter", 480).run([], []) == head


def test_a_larger_budget_goes_on_from_the_last_head_and_counts_the_users_text(base, winning):
    name = installed_head(base, "counter", minutes=1.0, chats=4, curve=[[1.0, 0.5]])
    earlier = library.resolve(name).path
    prompts = [messages_of(rules.text(0, 1500), None), messages_of("Hi", None)]
    head = job("counter", 60 + 240).run(prompts, [])
    record = head.record
    assert (head.name, earlier.exists(), record.curve[0]) == (name, False, [1.0, 0.5])
    assert (ffn_width(head), record.acceptance >= record.curve[1][1] > 0.05) == (rules.W, True)
    assert (record.prompts, record.chats, record.tokens > 5000) == (6, 4, True)


def test_a_base_models_head_is_the_start_and_is_the_rival(base):
    index.add("eagle3-counter", base, "imported")
    record = (head := job("counter", 240).run([], [])).record
    assert (record.base, record.rival) == ("eagle3-counter", "eagle3-counter")
    assert (ffn_width(head), record.acceptance >= record.curve[0][1] > 0.05) == (rules.W, True)
    assert 0 < record.speedup != 1


@pytest.mark.parametrize(
    ("chats", "start"), [([], ""), ([messages_of("Hi", None)], "fox-distilled")]
)
def test_another_models_head_passes_on_the_users_chats_only_if_they_are_given(
    base, tmp_path, chats, start
):
    def stop(progress):
        if progress.stage == "distill":
            raise Stop

    weights = (target := library.resolve("counter").path).read_bytes()
    at = read_header(target).data_start
    (tmp_path / "fox.gguf").write_bytes(weights[:at] + b"\x01" + weights[at + 1 :])
    index.add("fox", tmp_path / "fox.gguf", "imported")
    installed_head(base, "fox", chats=4)
    with pytest.raises(Stop):
        job("counter", 100, stop).run([], chats)
    assert saved_state()[0].base == start


def test_a_head_that_cannot_be_timed_gets_no_verdict(base):
    with pytest.raises(localspec.DistillError, match="cannot be timed"):
        verdict.speedup("counter", base, "", load_options({"context": 128}), lambda *_: None)


def test_the_data_stay_within_their_bound(base, winning, monkeypatch):
    monkeypatch.setattr("localspec.distillation.job._LEAST_TOKENS", 1)
    sizes, bound = collections.defaultdict(int), 4_000_000

    def watch(progress):
        if progress.message.startswith("writing"):
            dataset = Dataset(saved_state()[1], 3 * rules.W)
            sizes[dataset.shards()[-1]] = dataset.size()
            if len(sizes) == 2 and dataset.num_tokens(dataset.shards()[-1]) > 1000:
                raise Stop

    monkeypatch.setattr("localspec.distillation.job.Distillation._train", skip_training)
    with pytest.raises(Stop):
        job("counter", 100_000, watch, bound).run([], [])
    assert bound * 0.9 < max(sizes.values()) <= bound
    assert Dataset(saved_state()[1], 3 * rules.W).shards() == ["00002"]


def skip_training(job, seconds):
    job._state.training_seconds += seconds


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is full")
def test_a_full_disk_stops_the_run_and_loses_nothing(base):
    def fill_the_disk(progress):
        if (
            progress.stage == "distill"
            and not (file := saved_state()[1] / "checkpoint.part").exists()
        ):
            file.symlink_to("/dev/full")

    with pytest.raises(localspec.DistillError, match=r"No space left.*goes on from there"):
        job("counter", 300, fill_the_disk).run([], [])
    state, folder = saved_state()
    assert state.tokens == Dataset(folder, 3 * rules.W).num_tokens("00001") > 1000


def test_what_would_fail_later_is_refused_at_once(base, monkeypatch, tmp_path):
    with pytest.raises(localspec.DistillError, match="needs a disk of"):
        localspec.distill("counter", disk=10)
    with pytest.raises(localspec.DistillError, match="too short to train"):
        job("counter", 1).run([], [])
    usage = shutil.disk_usage(tmp_path)._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(localspec.DistillError, match="more room"):
        localspec.distill("counter")
    monkeypatch.setattr(hardware, "available_memory", lambda: 10**8)
    with pytest.raises(localspec.DistillError, match="of memory"):
        localspec.distill("counter")
    with pytest.raises(localspec.DistillError, match="layers of mamba"):
        localspec.distill(tiny.random_model(tmp_path / "mamba.gguf", "mamba"))
