"""A head is opened with its target, counted in the plan, and left out if it cannot be."""

import dataclasses
import json
import re

import pytest

import localspec
from localspec.backend.ffi import native
from localspec.backend.model.quantise import quantise
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.options import load_options
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from tests.support.architectures import KINDS, TINY
from tests.support.heads import random_file, random_pair
from tests.support.processes import localspec_command

OPTIONS = load_options({"threads": 1, "context": 16384, "gpu_layers": 0, "kernels": "off"})


def planned_load(target, draft="auto"):
    return LoadPlan.of(target, draft, OPTIONS).placed()


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_is_found_and_takes_the_memory_that_was_planned(tmp_path, kind):
    target, _ = random_pair(tmp_path, kind)
    import_path(tmp_path, "q8_0", ignore, quantise)
    planned, made = [], []
    for draft in (None, "auto"):
        plan = planned_load(target, draft)
        with native.logged() as log:
            models = open_models(plan, Interrupt())
            models.resources.close()
        assert bool(models.head) == bool(draft)
        planned.append(plan.placement.host)
        # A compute buffer is logged each time that it is reserved, but only once when freed.
        sizes = re.findall(r"(?:(?<!compute) buffer size =|buffer size is) +([\d.]+)", "".join(log))
        made.append(sum(map(float, sizes)) * 2**20)
    assert planned[1] - planned[0] == pytest.approx(made[1] - made[0], rel=0.15)


def test_a_built_in_head_yields_to_a_draft_that_is_named(tmp_path, files):
    target, _ = random_pair(tmp_path, "mtp")
    assert planned_load(target, files["good"]).head is None
    both = planned_load(target, ["built-in", files["good"]])
    assert (both.head.model.path, len(both.drafts)) == (target, 1)
    with pytest.raises(localspec.OptionError, match="only one head"):
        planned_load(target, ["built-in", random_file(tmp_path / "h.gguf", "mtp-file")])
    with pytest.raises(localspec.LocalspecError, match="no built-in head"):
        planned_load(files["target"], "built-in")


def test_a_head_without_room_is_left_out_unless_it_was_named(tmp_path, monkeypatch):
    target, _ = random_pair(tmp_path, "mtp")
    alone = LoadPlan.of(target, None, OPTIONS)
    needed = alone.placed_with_fewest_states(alone.machine).placement.host
    monkeypatch.setattr(hardware, "total_memory", lambda: int(needed / 0.9) + 1000)
    plan = planned_load(target)
    assert (plan.head, plan.placement.host) == (None, needed)
    assert "built-in is left out: too little memory" in plan.notes[-2]
    with pytest.raises(localspec.LoadError, match="needs"):
        planned_load(target, "built-in")


def test_a_head_that_llama_cpp_refuses_makes_way_for_a_draft_model(tmp_path):
    target = random_file(tmp_path / "t.gguf", "qwen3", dataclasses.replace(TINY, layers=12))
    random_file(tmp_path / "small.gguf", "qwen3")
    random_file(tmp_path / "head.gguf", "dflash", tensors={"fc.weight": None})
    import_path(tmp_path, "q8_0", ignore, quantise)
    plan = planned_load(target)
    assert (plan.head, [draft.model.name for draft in plan.drafts]) == (None, ["small"])
    assert re.search("head is left out.*fc.weight", plan.notes[-1])


@pytest.mark.slow
def test_show_counts_the_head_apart(tmp_path):
    target, head = random_pair(tmp_path, "eagle3")
    report = json.loads(localspec_command("show", target, "--draft", head, "--json").stdout)
    assert [each["role"] for each in report["models"]] == ["target", "head"]
    assert report["models"][1]["bytes"] > head.stat().st_size
    assert "EAGLE-3" in report["head"]
