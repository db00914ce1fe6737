"""Finds how much main memory is available without swapping.

The pages of mapped files count as available on every system, as they do on Linux.
"""

import ctypes
import mmap
import sys
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p

import psutil

_MAC_RECLAIMABLE = (
    "vm.page_free_count",
    "vm.page_pageable_external_count",
    "vm.page_purgeable_count",
)


class _WindowsCounters(ctypes.Structure):
    """The layout of Windows's `PROCESS_MEMORY_COUNTERS_EX2`."""

    _fields_ = (
        ("size", c_uint32),
        ("page_faults", c_uint32),
        ("peak_working_set", c_size_t),
        ("working_set", c_size_t),
        ("quotas_and_page_file", c_size_t * 6),
        ("committed", c_size_t),
        ("private_working_set", c_size_t),
        ("shared_commit", c_uint64),
    )


def available() -> int:
    reported: int = psutil.virtual_memory().available
    if psutil.MACOS:
        return _on_a_mac(reported)
    if psutil.WINDOWS:
        # A model's whole file stays mapped, and pages in a working set are not reported.
        counters = _windows_counters()
        # Before Windows 10 22H2 only the committed size is known, which is no smaller.
        private: int = counters.private_working_set or counters.committed
        return reported + max(0, int(counters.working_set) - private)
    return reported


def wired() -> int:
    """The bytes that macOS cannot page out, which include every program's GPU buffers."""
    return int(getattr(psutil.virtual_memory(), "wired", 0))


def sysctl(name: str) -> bytes:
    """A value of macOS's `sysctlbyname`, or nothing on other systems."""
    if not psutil.MACOS:
        return b""
    value, size = ctypes.create_string_buffer(256), c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def sysctl_number(name: str) -> int:
    return int.from_bytes(sysctl(name), sys.byteorder)


def _on_a_mac(reported: int) -> int:
    """psutil reports only free and inactive pages, which on a Mac in use are few.

    All cached files can be dropped, and other programs' memory can be compressed to about half.
    """
    reclaimable = max(reported, sum(map(sysctl_number, _MAC_RECLAIMABLE)) * mmap.PAGESIZE)
    # The percentage that is neither wired nor compressed already.
    pageable = psutil.virtual_memory().total * sysctl_number("kern.memorystatus_level") // 100
    compressible: int = pageable - reclaimable - psutil.Process().memory_info().rss
    return reclaimable + max(0, compressible) // 2


def _windows_counters() -> _WindowsCounters:
    counters = _WindowsCounters()
    if sys.platform == "win32":
        read, this_process = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo, c_void_p(-1)
        for size in (ctypes.sizeof(counters), _WindowsCounters.private_working_set.offset):
            if read(this_process, ctypes.byref(counters), size):
                break
    return counters
