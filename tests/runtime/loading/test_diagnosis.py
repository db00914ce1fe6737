"""What `doctor` says of a build, and the commands that it gives."""

import shlex
import sys

import pytest

from localspec.loading import diagnosis
from localspec.loading.diagnosis import Installation, diagnose
from scripts import bootstrap, wheels

BY_PIP, CLONE = Installation("sh", "1.2.3", False), Installation("sh", "1.2.3", True)


@pytest.mark.parametrize(
    ("vendor", "backends", "variant"),
    [
        ("NVIDIA", ["CPU"], "vulkan"),
        ("Intel", ["CPU"], "vulkan"),
        ("AMD", ["CUDA", "CPU"], "vulkan"),
        ("Apple", ["CPU"], "metal"),
    ],
)
def test_an_unused_gpu_gets_a_prebuilt_wheel(monkeypatch, vendor, backends, variant):
    monkeypatch.setattr(diagnosis.platform, "machine", lambda: "arm64")
    [finding] = diagnose(backends, False, [vendor], BY_PIP)
    assert finding.about_gpu
    assert finding.command.endswith(f"{wheels.INDEX}/{variant} llama-cpp-python==1.2.3")


def test_a_clone_is_sent_to_its_set_up(monkeypatch):
    for name in ("LOCALSPEC_BACKEND", "LOCALSPEC_BUILD", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    words = shlex.split(diagnose(["CPU"], False, ["AMD"], CLONE)[0].command)
    assert words[:3] == [sys.executable, "-m", bootstrap.__name__]
    assert bootstrap.read_options(words[3:]) == bootstrap.SetupOptions("auto")


def test_a_driver_or_an_intel_python_is_blamed_where_it_is_the_cause(monkeypatch):
    assert diagnose(["CUDA", "CPU"], True, ["NVIDIA"], BY_PIP) == []
    for backend in ("CUDA", "Vulkan"):
        [finding] = diagnose([backend, "CPU"], False, ["NVIDIA"], BY_PIP)
        assert f"{backend} finds none. Update its driver" in finding.problem
    monkeypatch.setattr(diagnosis.platform, "machine", lambda: "x86_64")
    assert "arm64 Python" in diagnose(["CPU"], False, ["Apple"], BY_PIP)[0].problem
