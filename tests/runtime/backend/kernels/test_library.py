"""A library that cannot be used is an error. Only a processor without our instructions is not."""

import json
import shutil

import pytest

from localspec.backend import kernels as device
from localspec.backend.ffi.libraries import library_in
from localspec.backend.kernels import library
from localspec.loading import diagnosis
from scripts import native
from tests.support import tiny
from tests.support.processes import localspec_command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    built = library.built().path
    monkeypatch.setenv("LOCALSPEC_KERNELS_FOLDER", str(tmp_path))
    monkeypatch.delenv("LOCALSPEC_INSTRUCTION_SET", raising=False)
    for path in (built, built.with_name(native.RECORD)):
        shutil.copy(path, tmp_path)
    return tmp_path


def assert_refused(folder, words):
    model = tiny.scripted_model(folder / "m.gguf", ["It ", "works"])
    done = localspec_command("run", model, "Hi")
    assert (done.returncode, done.stdout) == (1, "")
    assert words in " ".join(done.stderr.split())


def test_a_missing_library_is_an_error(folder):
    (folder / native.RECORD).unlink()
    assert_refused(folder, "has not been built. Install localspec again")


@pytest.mark.parametrize("part", ["binding", "ggml"])
def test_another_version_is_an_error(folder, part):
    record = folder / native.RECORD
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {part: "0.0.1"}), "utf-8")
    assert_refused(folder, "0.0.1")


def test_a_damaged_library_is_an_error(folder):
    library_in(folder).path.write_bytes(b"damaged")
    assert_refused(folder, "does not load")


def test_an_instruction_set_that_the_processor_lacks_is_an_error(folder, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_INSTRUCTION_SET", "sse2")
    assert_refused(folder, "is sse2. Choose from")


def test_a_processor_without_our_instructions_runs_on_ggmls(load, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "usable_isas", lambda _: [])
    monkeypatch.setattr(device, "_start", device._start.__wrapped__)
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["It ", "works"]))
    assert model.chat("Hi").text() == "It works"
    assert any("neither AVX2 nor NEON" in finding.problem for finding in diagnosis.examine())


@pytest.mark.slow
def test_doctor_and_bench_name_the_set_and_its_share(folder, monkeypatch):
    slowest = device.usable_isas(device.start().library)[-1]
    monkeypatch.setenv("LOCALSPEC_INSTRUCTION_SET", slowest)
    model = tiny.random_model(folder / "m.gguf", context=2048)
    told = f"{'AVX2' if slowest == 'avx2' else 'NEON with dot product'}, 100% of the weights"
    assert told in " ".join(localspec_command("doctor", model).stdout.split())
    assert told in localspec_command("bench", model, "--max-tokens", 2).stdout
    assert "% of the weights" not in localspec_command("doctor", model, "--kernels", "off").stdout
