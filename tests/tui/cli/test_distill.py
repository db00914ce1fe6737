"""`localspec distill`, and the commands that know its heads."""

import importlib.util
import json

import pytest

import localspec
from localspec.distillation.job import Distillation, DistilledHead
from localspec.distillation.state import run_folder, runs_folder
from localspec_registry import library
from localspec_registry.library import index
from localspec_registry.pairing import distilled
from tests.support import heads
from tests.support.distilling import installed_head
from tests.support.running import command, run, write_lines


@pytest.fixture
def head(tmp_path):
    target, file = heads.random_pair(tmp_path, "eagle3")
    index.add("fox", target, "imported")
    return file


@pytest.fixture
def given(head, monkeypatch):
    """The user's texts that each run gets. A run only installs a head."""
    runs, find = [], importlib.util.find_spec

    def noted(job, prompts, chats):
        runs.append([[[m.content for m in each] for each in kind] for kind in (prompts, chats)])
        made = library.resolve(installed_head(head, "fox", prompts=len(prompts), chats=len(chats)))
        return DistilledHead(made.name, made.path, distilled.record_of(made))

    monkeypatch.setattr(Distillation, "run", noted)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "torch" or find(name))
    return runs


def test_nothing_of_the_users_is_read_unless_it_is_asked_for(given, usual, tmp_path):
    run("--save", "My secret")
    run("--continue", "And more")
    said = command("distill", "fox").stdout
    assert "with none of your prompts or chats" in said
    assert "now the draft of fox: it decoded at 1.30 times the speed of lookup" in said
    prompts = write_lines(tmp_path / "prompts.txt", ["One", "Two"])
    made = json.loads(command("distill", "fox", "--chats", "--prompts", prompts, "--json").stdout)
    assert (made["prompts"], made["chats"], made["default"]) == (2, 2, True)
    chats = [["My secret"], ["My secret", "usual", "And more"]]
    assert given == [[[], []], [[["One"], ["Two"]], chats]]


def test_bad_arguments_are_refused_before_any_work(given, head, tmp_path):
    minutes = (["--minutes", each] for each in (0, "nan", 1e13))
    for flags in *minutes, ["--disk", -1], ["--draft", "none"], ["--lora", head]:
        assert command("distill", "fox", *flags).exit_code == 2
    with pytest.raises(localspec.OptionError, match="no saved chats"):
        command("distill", "fox", "--chats")
    for bad in {"text": "Hi"}, {"prompt": 5}, {"messages": [{"role": "king", "content": "Hi"}]}:
        lines = write_lines(tmp_path / "p.jsonl", [{"prompt": "Hi"}, bad])
        with pytest.raises(localspec.OptionError, match="line 2"):
            command("distill", "fox", "--prompts", lines)
    assert given == []


def test_without_pytorch_it_says_how_to_install_it(head, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(localspec.DistillError, match="-m pip install torch"):
        localspec.distill("fox")


def test_pair_advises_it_once_and_the_other_commands_know_the_head(head):
    assert ["distill fox" in command("pair", "fox").stdout for _ in range(2)] == [True, False]
    name = installed_head(head, "fox", prompts=3)
    assert f"fox uses {name}" in command("pair", "fox").stdout
    assert "from fox on 5,000 tokens, with 3 replies to your prompts" in command("list").stdout
    assert "right 50% of the time" in command("show", "fox").stdout
    assert "3 replies to your prompts" in command("show", name).stdout
    assert json.loads(command("show", name, "--json").stdout)["distilled"]["prompts"] == 3
    command("rm", name, "--yes")
    assert not library.scan().heads


def test_an_abandoned_run_can_be_deleted_and_one_at_work_cannot():
    with run_folder("working") as working:
        for folder in working, runs_folder() / "abandoned":
            folder.mkdir()
            (folder / "00001.rows").write_bytes(bytes(1000))
        assert "have 2 kB" in command("cache", "--clear").stdout
        assert "have 1 kB" in command("cache", "--clear-distill").stdout
        assert list(runs_folder().glob("*/")) == [working]
