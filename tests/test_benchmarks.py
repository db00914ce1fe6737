"""These tests run benchmarks as commands, since tests do not import them."""

import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_for(requirements):
    """Yields the names of the distributions that these requirements install."""
    for wanted in map(Requirement, requirements):
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            found = metadata.distribution(wanted.name)
            yield found.name
            yield from installed_for(found.requires or ())


@pytest.mark.slow
def test_the_gpu_bundle_has_every_package_that_the_gpu_tests_import():
    bundled = python("-m", "benchmarks.gpu.bundle", "--list").splitlines()
    there = {"localspec", "llama_cpp_python", *installed_for(bundled)}
    owners = metadata.packages_distributions()
    absent = [module for module, names in owners.items() if there.isdisjoint(names)]
    assert "mcp" in absent
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest\n"
    code += "sys.exit(pytest.main())"
    files = [path for path in ROOT.glob("tests/*/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
    python("-c", code, "--collect-only", "-m", "gpu", *files)


@pytest.mark.slow
def test_the_race_takes_another_checkouts_server(tmp_path):
    program = shutil.which("localspec", path=Path(sys.executable).parent)
    options = ["--baseline", program, "--every", 8, "--max-tokens", 24, "--json", tmp_path / "t"]
    printed = python("-m", "benchmarks.serving.race", "generated:small-draft", *options)
    [trial] = json.loads((tmp_path / "t").read_bytes())
    tokens = {name: timing["tokens"] for name, timing in trial["timings"].items()}
    assert tokens == {"localspec": 24, "plain": 24, "baseline": 24}
    assert trial["timings"]["plain"]["drafted"] == 0
    assert "| Over baseline |" in printed


@pytest.mark.slow
def test_a_block_of_16_that_is_right_90_percent_of_the_time_gives_7_tokens_a_step():
    options = ["--kernels=off", "--speculation=15", "--accept-rates", 0.9, 0.9, "--max-tokens=128"]
    printed = python("-m", "benchmarks.step.acceptance", "generated:small-dflash", *options)
    [line] = [line for line in printed.splitlines() if line.startswith("Tokens a step:")]
    # Such a head is expected to give 8.1.
    assert 7 < float(line.split()[-1]) < 10
