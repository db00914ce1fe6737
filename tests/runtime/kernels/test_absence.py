"""Without usable kernels localspec runs on ggml's, and `doctor` says why."""

import json
import platform
import shutil

import pytest

from localspec.backend import kernels as device
from scripts import kernels
from tests.support import tiny
from tests.support.processes import localspec_command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_KERNELS_FOLDER", str(tmp_path))
    monkeypatch.delenv("LOCALSPEC_INSTRUCTION_SET", raising=False)
    for name in (kernels.LIBRARY, kernels.RECORD):
        shutil.copy(kernels.SOURCES / name, tmp_path)
    return tmp_path


def assert_runs_without(folder, reason):
    model = tiny.scripted_model(folder / "m.gguf", ["It ", "works"])
    report = " ".join(localspec_command("doctor", model).stdout.split())
    assert reason in report
    assert "Kernels llama.cpp's" in report
    assert localspec_command("run", model, "Hi").stdout == "It works\n"


def test_no_compiler(folder, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    assert kernels.build(folder)
    assert_runs_without(folder, "the compiler absent++ was not found")


def test_an_unknown_processor(folder, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert kernels.build(folder)
    assert_runs_without(folder, "on riscv64")


@pytest.mark.parametrize("part", ["binding", "ggml"])
def test_another_version(folder, part):
    record = folder / kernels.RECORD
    record.write_text(json.dumps(json.loads(record.read_text()) | {part: "0.0.1"}))
    assert_runs_without(folder, "0.0.1")


def test_a_library_that_does_not_load(folder):
    (folder / kernels.LIBRARY).write_text("damaged")
    assert_runs_without(folder, "do not load")


def test_an_instruction_set_that_the_processor_lacks(folder, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_INSTRUCTION_SET", "sse2")
    assert_runs_without(folder, "is sse2. Choose from")


def test_doctor_and_bench_name_the_set_and_its_share(folder, monkeypatch):
    slowest = device.usable_sets(device.start().library)[-1]
    monkeypatch.setenv("LOCALSPEC_INSTRUCTION_SET", slowest)
    model = tiny.random_model(folder / "m.gguf", context=2048)
    told = f"{'AVX2' if slowest == 'avx2' else 'NEON with dot product'}, 100% of the weights"
    assert told in " ".join(localspec_command("doctor", model).stdout.split())
    assert told in localspec_command("bench", model, "--max-tokens", 2).stdout
    assert "% of the weights" not in localspec_command("doctor", model, "--kernels", "off").stdout
