"""These tests run `doctor --report` as a command, also with checks that go wrong."""

import collections
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from localspec.doctor import process, runner
from localspec.doctor.results import CheckResult
from localspec_registry.errors import StorageError
from localspec_registry.library import index
from localspec_tui.cli.commands import make_app
from tests.support.faulty_checks import check
from tests.support.processes import started, wait_until
from tests.support.systems import windows_lacks


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def doctor(monkeypatch):
    """Runs the command with these checks in the place of its own."""

    def run(first, *others, arguments=()):
        monkeypatch.setattr(runner, "MACHINE", first)
        monkeypatch.setattr(runner, "checks_for", lambda gpus: others)
        words = ["doctor", "--report", *arguments]
        return CliRunner().invoke(make_app(["doctor"]), words, catch_exceptions=False)

    return run


def written(name="localspec-report.md"):
    return Path(name).read_text("utf-8")


def test_the_checks_go_on_after_a_fault_and_a_crash(doctor):
    done = doctor(*map(check, ("fails", "crashes", "crashes_at_exit", "passes")))
    assert done.exit_code == 1
    assert done.stdout.startswith("3 of 4 checks did not pass: fails; crashes; crashes_at_exit.")
    report = written()
    for words in (
        *("| fails | failed |", "Not fine."),
        *("| crashes | crashed |", "while reading address 0.", "So far", "faulty_checks.py"),
        *("| crashes_at_exit | crashed |", "while exiting."),
        *("| passes | passed |", "A line"),
    ):
        assert words in report


def test_a_check_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    def impatient(doing):
        monkeypatch.setattr(process, "SILENCE_SECONDS", 0)

    process.run(result := CheckResult(check("hangs")), tmp_path, 0, impatient)
    assert (result.state, result.summary) == ("hung", "No progress for 0 s while sleeping.")
    with pytest.raises(psutil.NoSuchProcess):  # noqa: PT012
        if psutil.Process(pid := int(result.lines[0])).status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)


def test_a_device_that_has_hung_is_not_tried_again(doctor, monkeypatch):
    def run(result, *_):
        result.state = "hung" if result.check.title == "hangs" else "passed"

    monkeypatch.setattr(process, "run", run)
    assert doctor(check("hangs", "GPU"), check("again", "GPU"), check("other", "CPU")).exit_code
    assert "| again | skipped | 0 |\n| other | passed |" in written()


def test_no_file_is_overwritten(doctor):
    Path("localspec-report.md").write_text("Mine")
    done = doctor(check("passes"))
    assert (done.exit_code, "localspec-report-2.md" in done.stdout) == (0, True)
    done = doctor(check("passes"), arguments=["localspec-report.md"])
    assert (done.exit_code, "exists" in done.stderr) == (2, True)
    assert written() == "Mine"
    assert doctor(check("passes"), arguments=["new.md"]).exit_code == 0
    assert "| passes | passed |" in written("new.md")


@pytest.mark.parametrize("arguments", [["smollm2"], ["model.gguf"], ["--threads", "2"]])
def test_a_model_and_its_options_are_refused(doctor, arguments):
    assert doctor(check("passes"), arguments=arguments).exit_code == 2
    assert os.listdir() == ["scratch"]


def test_a_full_disk_is_told_before_any_check(doctor, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(10**6))
    with pytest.raises(StorageError, match=r"has 1 MB free.*TMPDIR"):
        doctor(check("passes"))
    assert os.listdir() == ["scratch"]


def test_the_folder_of_a_killed_run_is_removed_by_the_next(doctor, scratch):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    (scratch / f"localspec-doctor-{gone.pid}-a").mkdir()
    (running := scratch / f"localspec-doctor-{os.getpid()}-a").mkdir()
    doctor(check("passes"))
    assert list(scratch.iterdir()) == [running]
    running.rmdir()


@windows_lacks("SIGTERM that a process can handle")
def test_a_run_that_is_ended_leaves_its_report_and_no_models(scratch):
    with started("doctor", "--report") as command:
        wait_until(lambda: any(scratch.glob("*/*.gguf")))
        command.send_signal(signal.SIGTERM)
        assert command.wait(60) == 130
    assert "| The machine | passed |" in written()
    assert "The checks were interrupted." in written()


def test_nothing_personal_comes_through_an_error_or_the_log(doctor, files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", home := str(tmp_path / "Zoë O'Hara"))
    monkeypatch.setenv("USERPROFILE", home)
    monkeypatch.setenv("USER", "zohara")
    monkeypatch.setenv("ANY_PASSWORD", "hunter22")
    monkeypatch.setattr(socket, "gethostname", lambda: "moonbase.example")
    index.add("divorce-advice:q4", files["target"], "imported")
    private = [f"{home}/Tax papers/x.bin", "zohara", "moonbase", "hunter22", "divorce-advice:q4"]
    # Reversed, or it would be known as a variable's value.
    monkeypatch.setenv("LEAK", ": then ".join([*private, "ab12" * 16, "the end"])[::-1])
    assert doctor(check("leaks")).exit_code == 1
    report = written()
    safe = "<path>: then <user>: then <host>: then <value>: then <model>: then <key>: then the end"
    assert report.count(safe) == 4
    assert f"llama_model_load: {safe}" in report
    checkout = str(Path(__file__).parents[3])
    assert [w for w in (*private, "Hara", "Tax", tmp_path.name, checkout) if w in report] == []


@pytest.mark.slow
def test_all_checks_pass_and_do_less_without_time(monkeypatch, home):
    monkeypatch.setattr(runner, "SECONDS", 0)
    done = CliRunner().invoke(make_app(["doctor"]), ["doctor", "--report"], catch_exceptions=False)
    assert done.exit_code == 0, written()
    assert "The same text on 1 of 4 models." in written()
    assert "| 12 of 12 |" in written()
    assert "the whole model would take too long" in written()
    assert "| Rows | 1 |\n" in written()
    assert list(home.rglob("*.json")) == []
