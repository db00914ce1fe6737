"""The GPU check's stages, on a made-up recording and without its builds."""

import contextlib
import json
import platform
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu import ballast, bundle, check, loop, pairs, tests, workplace
from benchmarks.recording import Recording
from tests.support.planning import as_on_a_gpu
from tests.support.systems import WINDOWS


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Its bundle has a draft that is always right, on a text that never repeats."""
    monkeypatch.setattr(workplace, "ROOT", tmp_path)
    monkeypatch.setattr(workplace, "BUNDLE", tmp_path)
    monkeypatch.setattr(workplace.Workplace, "python", sys.executable)
    reply = list(range(100, 121))
    rows = [([token, *range(200, 215)], [9.0, *[0.0] * 15]) for token in reply]
    take = Recording("any", list(range(10)), reply, 0.0, 0, 1000, [rows, rows])
    workplace.recording_path().write_text(json.dumps([vars(take)] * 2))
    facts = workplace.manifest("{}.{}".format(*sys.version_info), platform.machine())
    (tmp_path / "manifest.json").write_text(json.dumps(facts | {"recorded": "a perfect pair"}))
    place = workplace.Workplace("cpu", True, None, None, [])
    (place.folder / "stages").mkdir(parents=True)
    return place


def table(text):
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| ")]
    head, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_a_bundle_for_another_python_is_refused(place, tmp_path):
    assert workplace.open_bundle() == "a perfect pair"
    (tmp_path / "manifest.json").write_text(json.dumps(workplace.manifest("2.7", "x86_64")))
    with pytest.raises(SystemExit, match=r"for python 2\.7.*make gpu-bundle"):
        workplace.open_bundle()


def installed_for(requirements):
    """The names of the distributions that these bring."""
    for wanted in map(Requirement, requirements):
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            found = metadata.distribution(wanted.name)
            yield found.name
            yield from installed_for(found.requires or ())


def test_the_bundle_has_every_package_that_the_gpu_tests_import():
    there = {"localspec", "llama_cpp_python", *installed_for(bundle.requirements())}
    there |= set(installed_for(["pytest-xdist"]))  # pytest loads it here, as it is installed.
    owners = metadata.packages_distributions()
    absent = [module for module, names in owners.items() if there.isdisjoint(names)]
    assert "mcp" in absent
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest\n"
    code += "sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, "--collect-only", *tests.pytest_arguments()]
    done = subprocess.run(command, cwd=workplace.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("scripted", "states"),
    [
        ({"pairs": "failed", "tests": "passed"}, ["failed", "waiting"]),
        ({"tests": "failed", "doctor": "passed"}, ["failed", "passed"]),
        ({"build-server": "waiting", "tests": "passed"}, ["waiting", "waiting"]),
        ({"doctor": "passed", "tests": "waiting"}, ["passed", "waiting"]),
        ({"tests": "waiting", "doctor": "passed"}, ["failed", "waiting"]),
    ],
    ids=["needed", "not needed", "a long build", "out of time", "never in time"],
)
def test_which_stages_follow_one_that_does_not_pass(place, monkeypatch, scripted, states):
    def run(stage, seconds):
        stage.write(scripted[stage.name], 1.0)
        return scripted[stage.name]

    monkeypatch.setattr(check.Stage, "run", run)
    stages = [check.Stage(place, name) for name in scripted]
    check.advance(stages, 0.0)
    assert [stage.read()[0] for stage in stages] == states


def test_a_stage_is_stopped_in_time_and_a_crash_is_reported(place, monkeypatch):
    stage = check.Stage(place, "tests")
    monkeypatch.setattr(check, "_ENTRY", "import time; time.sleep(1000)")
    assert stage.run(0.01) == "waiting"
    monkeypatch.setattr(check, "_ENTRY", "import os; print('So far'); os.kill(os.getpid(), 9)")
    assert stage.run(1000) == "failed"
    assert all(
        words in check.report([stage], False)
        for words in ("So far", f"status {9 if WINDOWS else -9}")
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_a_gpu])
def test_the_loop_follows_the_recording(place, capsys, device):
    pairs.run(place)
    with device():
        loop.run(place, "qwen3")
        steps = {row["Speculation"]: row["Tokens a step"] for row in table(capsys.readouterr().out)}
    assert [steps[mode] for mode in ("plain", "a chain of 3", loop.USELESS)] == [
        "1.00",
        "4.00",
        "1.00",
    ]


@pytest.mark.gpu
def test_a_small_pair_stays_on_the_gpu_beside_a_small_ballast(place, capsys):
    pairs.run(place)
    ballast.run(place, "qwen3")
    rows = table(capsys.readouterr().out)
    assert [bool(row["Draft"]) for row in rows] == [False, True] * 2
    assert all("CPU" not in row["Target"] for row in rows)
