"""The C++ builds with Clang and libc++, which a Mac has, as well as with GCC."""

import os
import subprocess

import pytest

from scripts import chat, kernels, source

CLANG = "clang++ -stdlib=libc++"
# Read now, as each test is given a home of its own.
_CACHE = source.cache_folder()


@pytest.mark.slow
@pytest.mark.parametrize("part", [kernels, chat], ids=["kernels", "chat"])
def test_clang_and_libcxx_build_it_without_warnings(part, tmp_path, monkeypatch):
    if subprocess.getstatusoutput(f"{CLANG} -E -x c++ -include span {os.devnull}")[0]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs clang and libc++-dev.")
    monkeypatch.setenv("CXX", CLANG)
    monkeypatch.setenv("XDG_CACHE_HOME", str(_CACHE.parent))
    assert part.build(tmp_path, kernels.STRICT) is None
