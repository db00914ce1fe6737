import shutil
from types import SimpleNamespace

import pytest

import localspec
from localspec.backend.ffi.layout import Device
from localspec.loading import hardware, integrated
from localspec.loading.capacity import Capacity

GIB = 1 << 30


def test_a_model_that_cannot_fit_is_refused_before_loading(files, monkeypatch):
    monkeypatch.setattr(hardware, "total_memory", lambda: 100_000)
    with pytest.raises(localspec.LoadError, match=r"needs .* room for 90 kB"):
        localspec.load(files["target"])


def test_container_limits_are_respected(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(hardware, "_fast_cores", int)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(12), raising=False)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert hardware.default_threads() == 8
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(6))
    assert hardware.default_threads() == 6
    (tmp_path / "cpu.max").write_text("350000 100000")
    (tmp_path / "memory.max").write_text("123456")
    assert (hardware.default_threads(), hardware.total_memory()) == (3, 123456)


def test_efficiency_cores_get_no_threads(tmp_path, monkeypatch):
    """Three performance cores of two threads each, and four efficiency cores."""
    for cpu in range(10):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(
            f"{cpu & 6}-{cpu | 1}" if cpu < 6 else f"{cpu}"
        )
    (tmp_path / "cpu_core").mkdir()
    (tmp_path / "cpu_core/cpus").write_text("0-3,5\n")
    for name in ("DEVICES", "CGROUP"):
        monkeypatch.setattr(hardware, name, tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 10 if logical else 7)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(10), raising=False)
    assert hardware.default_threads() == 3


@pytest.mark.parametrize(
    ("told", "gpu_total", "unified", "expected"),
    [(8, 12, True, 8), (None, 24, True, 8), (None, 12, True, 0), (8, 24, False, 0)],
    ids=["AMD's driver", "more than the system has", "a Mac", "a card"],
)
def test_firmware_may_keep_memory_for_a_gpu(
    tmp_path, monkeypatch, told, gpu_total, unified, expected
):
    if told:
        (tmp_path / "card1/device").mkdir(parents=True)
        (tmp_path / "card1/device/mem_info_vram_total").write_text(f"{told * GIB}\n")
    memory = hardware.psutil.virtual_memory()._replace(total=16 * GIB)
    monkeypatch.setattr(hardware, "CARDS", tmp_path)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: memory)
    gpu = Device("GPU0", "a GPU", gpu_total * GIB, gpu_total * GIB, unified)
    assert hardware.carve_out([gpu]) == expected * GIB


@pytest.mark.parametrize(
    ("memory", "gpu", "gpu_memory", "cores", "disk", "name"),
    [
        (2, "", 0, 4, 500, "smollm2:360m-q8_0"),
        (4, "", 0, 4, 500, "qwen3.5:2b-q4_k_m"),
        (16, "", 0, 8, 500, "qwen3.5:4b-q4_k_m"),
        (32, "", 0, 2, 500, "qwen3.5:2b-q4_k_m"),
        (32, "", 0, 8, 500, "qwen3.6:35b-a3b-q4_k_m"),
        (32, "", 0, 8, 10, "qwen3.5:4b-q4_k_m"),
        (16, "Intel Arc, shared", 8, 8, 500, "qwen3.5:4b-q4_k_m"),
        (8, "Apple M1", 5.3, 4, 500, "qwen3.5:4b-q4_k_m"),
        (16, "Apple M4", 10.6, 4, 500, "qwen3.5:9b-q4_k_m"),
        (24, "Apple M4", 16, 4, 500, "gemma4:26b-a4b-q4_0"),
        (48, "Apple M4 Pro", 36, 8, 500, "qwen3.6:35b-a3b-q4_k_m"),
        (8, "A card", 8, 8, 500, "qwen3.5:9b-q4_k_m"),
        (16, "A card", 12, 8, 500, "qwen3.8:27b-q2_k_xl"),
        (32, "A card", 24, 8, 500, "qwen3.8:27b-q4_k_m"),
    ],
)
def test_the_starter_suits_the_machine(monkeypatch, memory, gpu, gpu_memory, cores, disk, name):
    size = int(gpu_memory * GIB)
    gpus = [Device("GPU0", gpu, size, size, gpu != "A card")] if gpu else []
    monkeypatch.setattr(integrated, "usable_gpus", lambda options: (gpus, []))
    monkeypatch.setattr(hardware, "total_memory", lambda: memory * GIB)
    monkeypatch.setattr(hardware, "carve_out", lambda gpus: 0)
    monkeypatch.setattr(hardware, "default_threads", lambda: cores)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk * GIB))
    assert Capacity.here().recommend().name == name


def test_what_a_container_already_holds_is_not_available(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("8000000\n")
    (tmp_path / "memory.stat").write_text("anon 5000000\nfile 2000000\nanon_thp 1\n")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    assert hardware.available_memory() == 3_000_000
