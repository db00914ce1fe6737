"""What macOS and Windows say of the machine, with their answers made up."""

import mmap
import sys
from types import SimpleNamespace

import psutil
import pytest

from localspec.backend.ffi import host_memory
from localspec.loading import hardware

GIB = 1 << 30


@pytest.fixture
def system(monkeypatch, tmp_path):
    def pretend(name, available, rss=0):
        monkeypatch.setattr(hardware, "CGROUP", tmp_path)
        for each in ("MACOS", "WINDOWS"):
            monkeypatch.setattr(psutil, each, each == name)
        memory = SimpleNamespace(total=16 * GIB, available=available * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=rss * GIB))

    return pretend


@pytest.mark.parametrize(
    ("cached", "level", "own", "expected"),
    [(5, 75, 0, 9), (5, 75, 4, 7), (1, 25, 0, 4), (0, 0, 0, 4)],
    ids=["in use", "our own memory stays whole", "under pressure", "no answer"],
)
def test_a_mac_can_drop_cached_files_and_compress_other_programs(
    system, monkeypatch, cached, level, own, expected
):
    """psutil reports 4 GiB of the 16, of which 1 is free."""
    system("MACOS", available=4, rss=own)
    said = {
        "vm.page_free_count": GIB // mmap.PAGESIZE,
        "vm.page_pageable_external_count": cached * GIB // mmap.PAGESIZE,
        "kern.memorystatus_level": level,
    }
    monkeypatch.setattr(
        host_memory, "sysctl", lambda name: said.get(name, 0).to_bytes(4, sys.byteorder)
    )
    assert hardware.available_memory() == expected * GIB


@pytest.mark.parametrize(
    ("private", "committed", "expected"), [(1, 7, 8), (0, 2, 7), (0, 7, 3)], ids=str
)
def test_on_windows_our_mapped_files_count_as_available(
    system, monkeypatch, private, committed, expected
):
    system("WINDOWS", available=3)
    counters = host_memory._WindowsCounters(
        working_set=6 * GIB, private_working_set=private * GIB, committed=committed * GIB
    )
    monkeypatch.setattr(host_memory, "_windows_counters", lambda: counters)
    assert hardware.available_memory() == expected * GIB


def test_a_file_that_we_map_and_read_does_not_count_as_our_private_memory(tmp_path):
    if sys.platform != "win32":
        pytest.skip("It reads Windows's own counters.")
    (path := tmp_path / "weights").write_bytes(bytes(64 << 20))
    before = host_memory._windows_counters()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        assert mapped.find(b"x") == -1
        after = host_memory._windows_counters()
    assert after.working_set - before.working_set > 48 << 20
    assert after.committed - before.committed < 16 << 20


def test_windows_names_a_cards_maker_before_it_has_a_driver(monkeypatch, tmp_path):
    def output(*command):
        ids = "PCI\\VEN_8086&DEV_9A49\r\nPCI\\VEN_10DE&DEV_25A2\r\nROOT\\DISPLAY\\0000"
        return ids if "-NoProfile" in command else ""

    monkeypatch.setattr(hardware.platform, "system", lambda: "Windows")
    monkeypatch.setattr(hardware, "CARDS", tmp_path)
    monkeypatch.setattr(hardware, "_output", output)
    assert hardware.gpu_vendors() == ["NVIDIA", "Intel"]


def test_a_programs_output_may_be_in_any_code_page():
    program = "import os; os.write(1, b'GPU \\x81\\xff')"
    assert hardware._output(sys.executable, "-c", program).startswith("GPU ")
