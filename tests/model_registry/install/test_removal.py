"""`rm` deletes a model with what came with it, and nothing that is still wanted."""

import pytest

import localspec
from localspec_registry import library
from localspec_registry.install import removal
from localspec_registry.library import catalog, index
from tests.support import tiny
from tests.support.processes import localspec_command
from tests.support.repos import DRAFT, installed


@pytest.mark.usefixtures("published")
def test_rm_keeps_a_draft_that_another_model_needs(hub, big, home):
    other = catalog.find("qwen3:14b")[0]
    hub.put(other.repo, other.file, big)
    localspec.pull("qwen3:8b")
    localspec.pull("qwen3:14b")
    assert localspec_command("rm", "qwen3:8b", stdin=b"n\n").returncode == 1
    assert len(installed()) == 3
    assert f"stays, for {other.name}" in localspec_command("rm", "qwen3:8b", stdin=b"y\n").stderr
    assert installed() == [DRAFT.name, other.name]
    removal.remove(removal.plan_removal("qwen3:14b"))
    assert (installed(), list(home.rglob("*.gguf"))) == ([], [])


@pytest.mark.parametrize("order", [1, -1])
def test_a_draft_that_was_asked_for_outlives_its_target(hub, files, tmp_path, order):
    target, draft = catalog.find("qwen3:14b")[0], catalog.find("qwen3:0.6b-q4_0")[0]
    hub.put(target.repo, target.file, tiny.random_model(tmp_path / "big.gguf", layers=8))
    hub.put(draft.repo, draft.file, files["good"])
    for entry in (draft, target)[::order]:
        localspec.pull(entry.name)
    removal.remove(removal.plan_removal(target.name))
    assert [model.name for model in library.scan().models] == [draft.name]


def test_removing_with_a_loaded_draft_records_what_went(hub, files, tmp_path, held_open):
    target, draft = catalog.find("qwen3:14b")[0], catalog.find("qwen3:0.6b-q4_0")[0]
    hub.put(target.repo, target.file, tiny.random_model(tmp_path / "big.gguf", layers=8))
    hub.put(draft.repo, draft.file, files["good"])
    localspec.pull(target.name)
    held_open[draft.file] = 1000
    with pytest.raises(localspec.LocalspecError, match=f"close it first.*rm {draft.name}"):
        removal.remove(removal.plan_removal(target.name))
    assert (list(index.read()), library.scan().broken) == ([draft.name], [])
