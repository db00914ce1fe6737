"""GPUs that share the host's memory: integrated ones that may be slow, and a Mac's."""

import dataclasses
import json
import subprocess
import sys

import psutil
import pytest

from localspec.api.model_details import details_of
from localspec.backend import kernels
from localspec.backend.ffi import devices, host_memory
from localspec.backend.ffi.layout import Device
from localspec.backend.kernels import device_speed
from localspec.errors import DecodeError
from localspec.loading import hardware, metal
from localspec.loading.capacity import Capacity
from localspec.loading.load_plan import LoadPlan
from localspec.options import load_options
from tests.support.gpu import model_file, on_gpu

GIB = 1 << 30
INTEGRATED = Device("Vulkan0", "Intel UHD Graphics", 8 * GIB, 8 * GIB, unified=True)
APPLE = Device("MTL0", "Apple M2", 11 * GIB, 11 * GIB, unified=True, metal=True)


@pytest.fixture
def measured(monkeypatch):
    """The CPU takes 4 ms to decode, and 64 ms to prefill 64 rows."""
    timed = []

    def with_gpu(gpu, decoding, prefill):
        monkeypatch.setattr(devices, "gpus", lambda: [gpu])
        monkeypatch.setattr(device_speed, "on_cpu", lambda *_: [0.004, 0.064])
        monkeypatch.setattr(
            device_speed, "on_gpu", lambda *_: timed.append(1) or [decoding, prefill]
        )
        return timed

    return with_gpu


def placed(path, **options):
    return LoadPlan.of(path, None, load_options(options)).placed()


def test_a_slow_integrated_gpu_is_measured_once_and_left_out(measured, files, load):
    timed = measured(INTEGRATED, 0.008, 0.128)
    plan = placed(files["target"])
    assert plan.target.where == "CPU"
    assert plan.notes == (
        "Intel UHD Graphics is not used, as it took 2.0 times as long as the CPU when it was "
        "measured. Set gpu_layers to use it all the same.",
    )
    assert (load(files["target"]).device, Capacity.here().gpu, timed) == ("CPU", 0, [1])


@pytest.mark.parametrize(
    "options", [{"gpu_layers": "all"}, {"gpu_layers": 1}, {"cpu_experts": 0}], ids=str
)
def test_an_option_that_asks_for_a_slow_gpu_gets_it(measured, files, options):
    timed = measured(INTEGRATED, 0.008, 0.128)
    assert ("Vulkan0" in placed(files["target"], **options).target.where, timed) == (True, [])


@pytest.mark.parametrize(
    ("gpu", "decoding", "prefill", "measurements"),
    [
        (INTEGRATED, 0.005, 0.02, [1]),
        (INTEGRATED, 0.0042, 0.067, [1]),
        (APPLE, 1, 1, []),
        (dataclasses.replace(INTEGRATED, unified=False), 1, 1, []),
    ],
    ids=["quicker on prompts", "about as quick", "Apple's", "a card"],
)
def test_dedicated_fast_and_apple_gpus_are_used(
    measured, files, gpu, decoding, prefill, measurements
):
    timed = measured(gpu, decoding, prefill)
    assert (placed(files["target"]).target.where, timed) == (gpu.name, measurements)


def test_a_measurement_that_fails_is_not_kept(measured, files, monkeypatch):
    def fail(*_):
        raise DecodeError("There is no memory.")

    measured(INTEGRATED, 0.008, 0.128)
    with monkeypatch.context() as patch:
        patch.setattr(device_speed, "on_gpu", fail)
        assert placed(files["target"]).target.where == "Vulkan0"
    assert placed(files["target"]).target.where == "CPU"


@pytest.mark.parametrize("place", ["kernels", "ggml", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_products_run_on_each_device(monkeypatch, place):
    monkeypatch.setattr(device_speed, "OUTPUTS", 64)
    if place == "GPU":
        times = device_speed.on_gpu(devices.gpus()[0], (1, 64))
    else:
        times = device_speed.on_cpu(kernels.start() if place == "kernels" else None, 2, (1, 64))
    assert [time > 0 for time in times] == [True, True]


@pytest.fixture
def free_gib(monkeypatch):
    """On a Mac of 20 GiB, of which a plan may use 18."""

    def free(model, wired=2):
        monkeypatch.setattr(hardware, "total_memory", lambda: 20 * GIB)
        monkeypatch.setattr(host_memory, "wired", lambda: wired * GIB)
        return LoadPlan.of(model, None, load_options({})).devices[0].free / GIB

    monkeypatch.setattr(devices, "gpus", lambda: [APPLE])
    return free


def test_what_other_programs_have_wired_is_not_free_on_a_macs_gpu(free_gib, files):
    assert [free_gib(files["target"], wired) for wired in (2, 12, 19)] == [11, 6, 0]


def test_what_our_other_processes_have_loaded_is_not_free_on_a_macs_gpu(free_gib, files, home):
    program = f"""
from localspec.loading import metal
with metal.record_usage({str(files["target"])!r}, {5 * GIB}, {7 * GIB}):
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as server:
        server.stdout.readline()
        # The same file's pages are shared.
        assert (free_gib(files["good"]), free_gib(files["target"])) == (4, 9)
        for child in psutil.Process(server.pid).children():
            child.kill()
            child.wait()
        server.kill()
    with metal.record_usage(files["good"], GIB, GIB):
        assert free_gib(files["target"]) == 11
    assert not list((home / "cache/metal.v1").iterdir())


@pytest.mark.gpu
def test_a_model_on_metal_is_recorded_for_as_long_as_it_is_loaded(monkeypatch, tmp_path, home):
    gpus = [dataclasses.replace(gpu, metal=True) for gpu in devices.gpus()]
    monkeypatch.setattr(devices, "gpus", lambda: gpus)
    with on_gpu(model_file(tmp_path / "m.gguf")) as model:
        [note] = (json.loads(path.read_bytes()) for path in home.glob("cache/metal.v1/*"))
        assert 0 < note["weights"] < note["total"] == details_of(model).on_gpus
    assert not list(home.glob("cache/metal.v1/*"))
