"""Asks the system for the cores and memory that this process may use, and for the GPUs' makers."""

import contextlib
import ctypes
import math
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from localspec.backend.ffi import host_memory
from localspec.backend.ffi.layout import Device

CGROUP, DEVICES, CARDS = Path("/sys/fs/cgroup"), Path("/sys/devices"), Path("/sys/class/drm")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_MANY_CORES = 12
_WINDOWS_PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


def default_threads() -> int:
    """One thread for each fast core. ggml's threads wait for each other, so more are far slower."""
    return _within_limits(_fast_cores() or _physical_cores())


def thread_choices() -> tuple[int, ...]:
    """The default, and then the other numbers of threads that may suit this processor."""
    physical = _physical_cores()
    counts = [*_cores_by_speed(), physical, psutil.cpu_count(logical=True) or physical]
    # A few cores can use up the memory's bandwidth, and then more only add waiting.
    if physical >= _MANY_CORES and len(_cores_by_speed()) < 2 and not _fast_cores():
        counts.append(physical // 2)
    return tuple(dict.fromkeys([default_threads(), *map(_within_limits, counts)]))


def is_busy() -> bool:
    """Whether other work is loading the cores. Finding out takes a tenth of a second."""
    loads = psutil.cpu_percent(0.1, percpu=True)
    return sum(loads) / 100 > max(1.5, len(loads) / 5)


def _within_limits(threads: int) -> int:
    """Caps a number of threads by the process's affinity and its cgroup's CPU quota."""
    limits = [threads]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for quota, period in (
        (_cgroup_values("cpu.max")[:1], _cgroup_values("cpu.max")[1:]),
        (_cgroup_values("cpu/cpu.cfs_quota_us"), _cgroup_values("cpu/cpu.cfs_period_us")),
    ):
        if quota and period and quota[0].isdigit():
            limits.append(math.floor(int(quota[0]) / int(period[0])))
    return max(1, min(limits))


def total_memory() -> int:
    limits = _cgroup_values("memory.max") + _cgroup_values("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(word) for word in limits if word.isdigit())])


def available_memory() -> int:
    """The bytes of main memory that can be allocated without swapping."""
    statistics = _read(CGROUP / "memory.stat") + _read(CGROUP / "memory/memory.stat")
    held = re.search(r"^(?:anon|total_rss) (\d+)", statistics, re.MULTILINE)
    return min(host_memory.available(), total_memory() - (int(held[1]) if held else 0))


def carve_out(gpus: Sequence[Device]) -> int:
    """The memory that firmware reserves for an integrated GPU, and the system's total leaves out.

    Only AMD's Linux driver reports it. Elsewhere it is at least what the GPU has beyond that total.
    """
    seen = max((gpu.total for gpu in gpus if gpu.unified), default=0)
    reported = [_read(path).strip() for path in CARDS.glob("card*/device/mem_info_vram_total")]
    least = min((int(size) for size in reported if size.isdigit()), default=0)
    return min(seen, max(least, seen - psutil.virtual_memory().total))


def processor() -> str:
    if sys.platform == "win32":
        import winreg

        with (
            contextlib.suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_PROCESSOR) as key,
        ):
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    brand = host_memory.sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    named = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return named[1] if named else brand or platform.machine()


def gpu_vendors() -> list[str]:
    """The makers of this machine's GPUs, whatever llama.cpp was built for; the best first."""
    if platform.system() == "Darwin":
        return ["Apple"] if "Apple" in processor() else []
    cards = CARDS.glob("card*/device/vendor")
    found = {_PCI_VENDORS.get(_read(card).strip()) for card in cards}
    if "GPU" in _output("nvidia-smi", "-L"):
        found.add("NVIDIA")
    if platform.system() == "Windows":
        # A card without its driver has no maker's name yet, and a user's profile may print or ask.
        query = "(Get-CimInstance Win32_VideoController).PNPDeviceID"
        ids = _output("powershell", "-NoProfile", "-NonInteractive", "-Command", query)
        found |= {_PCI_VENDORS.get(f"0x{id.lower()}") for id in re.findall(r"VEN_(\w{4})", ids)}
    return [vendor for vendor in _PCI_VENDORS.values() if vendor in found]


def _physical_cores() -> int:
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _cores_by_speed() -> list[int]:
    """On Windows: how many cores are of the fastest kind, of the two fastest kinds, and so on."""
    records, classes = _windows_cores(), []
    while records:
        # SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX: Size and EfficiencyClass.
        size, speed = struct.unpack_from("<4xIxB", records)
        classes.append(speed)
        records = records[size:]
    return [sum(each >= least for each in classes) for least in sorted(set(classes), reverse=True)]


def _windows_cores() -> bytes:
    """GetLogicalProcessorInformationEx's record for each physical core; empty on other systems."""
    if sys.platform != "win32":
        return b""
    records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    found = ctypes.windll.kernel32.GetLogicalProcessorInformationEx(0, records, ctypes.byref(size))
    return records.raw[: size.value] if found else b""


def _fast_cores() -> int:
    """The performance cores of a Mac, or of an Intel processor under Linux; else 0."""
    cores = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _read(DEVICES / "cpu_core/cpus")):
        for cpu in range(int(first), int(last or first) + 1):
            cores.add(_read(DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list"))
    return len(cores - {""}) or host_memory.sysctl_number("hw.perflevel0.physicalcpu")


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=15, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def _cgroup_values(name: str) -> list[str]:
    return _read(CGROUP / name).split()


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
