"""Heads that `distill` has made, in the library."""

import shutil

import pytest

from localspec_registry import library, pairing
from localspec_registry.install import removal
from localspec_registry.library import index
from tests.support.distilling import installed_head
from tests.support.head_files import sized
from tests.support.heads import random_file, random_tensor


@pytest.fixture
def head(tmp_path):
    """Installs the model `fox`, and a fine-tune of it. Gives a head's file that fits both."""
    deep = sized(layers=24)
    index.add("fox", random_file(tmp_path / "fox.gguf", "llama", **deep), "imported")
    changed = {"blk.9.attn_q.weight": random_tensor("other", (64, 64))}
    tuned = random_file(tmp_path / "tuned.gguf", "llama", tensors=changed, **deep)
    index.add("tuned", tuned, "imported")
    return random_file(tmp_path / "head.gguf", "eagle3", **deep)


def chosen(model):
    return [draft.name for draft in pairing.choose(library.resolve(model), library.scan())]


def reason(model):
    ranked = pairing.rank(library.resolve(model), library.scan())
    return next(each.reason for each in ranked if pairing.is_head(each.model))


def test_it_drafts_for_its_own_weights_under_any_name_and_for_no_others(head, tmp_path):
    name = installed_head(head, "fox")
    copy = shutil.copy(tmp_path / "fox.gguf", tmp_path / "renamed.gguf")
    assert (chosen("fox"), chosen(copy), chosen("tuned")) == ([name], [name], [])
    assert reason("tuned").endswith("distilled from fox; but those are other weights")


def test_one_that_did_not_win_is_not_chosen(head):
    installed_head(head, "fox", speedup=1.01, acceptance=0.9)
    assert chosen("fox") == []
    assert reason("fox").endswith("but it decoded at 1.01 times the speed of lookup")


@pytest.mark.parametrize(("rival", "best"), [("cub", "fox-distilled"), ("", "cub")])
def test_a_timing_outweighs_an_estimate(head, tmp_path, rival, best):
    index.add("cub", random_file(tmp_path / "cub.gguf", "llama", **sized(layers=1)), "imported")
    installed_head(head, "fox", acceptance=0.25, rival=rival)
    assert chosen("fox") == [best]


def test_it_stays_when_its_model_is_removed(head):
    name = installed_head(head, "fox")
    file, plan = library.resolve(name).path, removal.plan_removal("fox")
    assert (plan.delete, plan.notes[-1].endswith(f"localspec rm {name}")) == ([], True)
    removal.remove(removal.plan_removal(name))
    assert not file.parent.exists()
