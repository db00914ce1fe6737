"""Which compiler builds our C++, what a failure says, and that it builds for a Mac."""

import os
import re
import shlex
import struct
import subprocess
import sys

import pytest

from localspec.backend.ffi import native as llama
from scripts import kernels, native, source, toolchain
from tests.support.toolchain import real_cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows always compiles with zig")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts a program that exits with a status on a PATH that has no others."""

    def add(name, status):
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n", "utf-8")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    return add


@posix_only
@pytest.mark.parametrize(("status", "is_zig"), [(None, True), (1, True), (0, False)])
def test_zig_stands_in_for_a_compiler_that_is_absent_or_too_old(programs, status, is_zig):
    if status is not None:
        programs("c++", status)
    assert (toolchain.needs_zig(), toolchain.find().is_zig) == (is_zig, is_zig)


@posix_only
@pytest.mark.parametrize("has_tools", [False, True])
def test_a_mac_without_its_tools_is_not_asked_to_compile(monkeypatch, has_tools):
    asked = []
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(toolchain.sys, "platform", "darwin")
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(toolchain, "_passes", lambda *words: asked.append(words[0]) or has_tools)
    assert toolchain.needs_zig() != has_tools
    assert asked == ["xcode-select", "/usr/bin/c++"][: 1 + has_tools]


def test_asking_zig_its_version_leaves_no_file(tmp_path, monkeypatch):
    (folder := tmp_path / "clone").mkdir()
    monkeypatch.chdir(folder)
    version = source.requirement("ziglang").partition("==")[2]
    assert version in toolchain.zig("darwin", "aarch64").identity()
    assert list(folder.iterdir()) == []


def test_cxx_chooses_the_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "zig")
    assert toolchain.find().is_zig
    monkeypatch.setenv("CXX", sys.executable)
    assert toolchain.find().command == [sys.executable]
    monkeypatch.setenv("CXX", "absent++ -O2")
    with pytest.raises(source.BuildError, match=r"absent\+\+ -O2, which was not found"):
        toolchain.find()


@pytest.mark.parametrize(
    "command", [("scripts.native", "--into"), ("hatchling", "build", "-t", "wheel", "-d")]
)
def test_a_failed_build_is_an_error_in_the_compilers_words(tmp_path, monkeypatch, command):
    (tmp_path / "broken.py").write_text("raise SystemExit('error: no room')", "utf-8")
    monkeypatch.setenv("CXX", shlex.join([sys.executable, str(tmp_path / "broken.py")]))
    with real_cache():
        done = subprocess.run(
            [sys.executable, "-m", *command, tmp_path / "out"],
            cwd=source.ROOT,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    assert done.returncode == 1
    assert re.search(r"error: no room\s+.* could not compile .* Set CXX=zig", done.stderr)
    assert "Traceback" not in done.stderr
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", native.LIBRARIES)
def test_it_builds_for_apple_silicon_and_needs_only_the_system_and_llama_cpp(name, tmp_path):
    """zig links against the list of what libSystem exports, so a missing symbol fails the link."""
    with real_cache():
        mac = toolchain.zig("darwin", "aarch64")
        library = native.build(name, tmp_path, mac, toolchain.STRICT).read_bytes()
    magic, processor, _, kind, _, commands_size, flags = struct.unpack_from("<7I", library)
    assert (magic, processor, kind) == (0xFEEDFACF, 0x0100000C, 6)  # A dylib for arm64.
    no_undefined, two_level_names = 0x1, 0x80
    assert flags & no_undefined
    assert flags & two_level_names
    load_commands = library[32 : 32 + commands_size]
    assert re.findall(rb"/usr/[\w/.+]+\.dylib", load_commands) == [b"/usr/lib/libSystem.B.dylib"]
    listed = re.findall(
        r"IMPORTED\((ggml\w+)\)", (kernels.SOURCES / "ggml_backend/imports.h").read_text("utf-8")
    )
    imported = [each for each in listed if f"{each}\0".encode() in library]
    assert ("ggml_graph_compute" in imported) == (name == "kernels")
    assert all(map(llama.address, imported))
