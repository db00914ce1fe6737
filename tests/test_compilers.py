"""The C++ builds with Clang and libc++, which a Mac has, as well as with GCC."""

import os
import subprocess

import pytest

from scripts import chat, kernels
from tests.support.toolchain import CACHE, need

CLANG = "clang++ -stdlib=libc++"


@pytest.mark.slow
@pytest.mark.parametrize("part", [kernels, chat], ids=["kernels", "chat"])
def test_clang_and_libcxx_build_it_without_warnings(part, tmp_path, monkeypatch):
    status, _ = subprocess.getstatusoutput(f"{CLANG} -E -x c++ -include span {os.devnull}")
    need(status == 0, "It needs clang and libc++-dev.")
    monkeypatch.setenv("CXX", CLANG)
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE.parent))
    assert part.build(tmp_path, kernels.STRICT) is None
