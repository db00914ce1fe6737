"""Builds llama.cpp apart from its binding, which finds it through `LLAMA_CPP_LIB_PATH`.

Standard library only.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from scripts import builds
from scripts import source as package
from scripts.source import BuildError, binding_version, cache_folder, download

BACKENDS = ("cuda", "vulkan", "cpu")
# What the libraries and llama-server are built from, and the binding's Python files.
_KEPT = re.compile(
    r"""LICENSE\.md | llama_cpp/[^/]+ | vendor/llama\.cpp/(
        CMakeLists\.txt | LICENSE | (cmake|common|include|licenses|src|vendor)/.+
        | ggml/(CMakeLists\.txt | (cmake|include)/.+ | src/([^/]+ | ggml-(cpu|cuda|rpc|vulkan)/.+))
        | tools/(?!.*(/tests/|\.(md|jpe?g|png|mp3|mp4|wav)$)).+
        | scripts/ui-assets\.cmake | ui/apps/chat/(CMakeLists\.txt|ui\.\w+\.in)
    )""",
    re.VERBOSE,
)
# The server's web page would be downloaded.
_LEFT_OUT = ("BUILD_APP", "BUILD_EXAMPLES", "BUILD_TESTS", "OPENSSL", "USE_PREBUILT_UI")


def digest(*parts: str) -> str:
    return package.digest(_KEPT.pattern, *parts)


def source() -> Path:
    """The part of the pinned source package that is needed, unpacked in the cache."""
    folder = cache_folder() / f"source-{binding_version()}-{digest()}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            archive_path = download(Path(scratch))
        except BuildError as error:
            sys.exit(str(error))
        with tarfile.open(archive_path) as archive:
            for member in archive:
                name = member.name.partition("/")[2]
                if member.isfile() and _KEPT.fullmatch(name):
                    archive.extract(member.replace(name=f"kept/{name}"), scratch, filter="data")
        Path(scratch, "kept").rename(folder)
    return folder


def build(source: Path, folder: Path, backend: str, target: str, flags: Sequence[str] = ()) -> Path:
    """Goes on from where it was stopped. `target` is `llama` or `llama-server`.

    Gives the folder with the libraries and programs.
    """
    for program in ("cmake", "ninja"):
        if not shutil.which(program):
            sys.exit(f"llama.cpp is built with {program}. Install it, or put it on the PATH.")
    flags = [builds.FLAGS[backend], *(f"-DLLAMA_{name}=off" for name in _LEFT_OUT), *flags]
    if not (folder / ".ninja_log").exists():
        # CMake would hold on to the tools that it found in a try that failed.
        shutil.rmtree(folder, ignore_errors=True)
    run(["cmake", "-GNinja", "-S", source / "vendor/llama.cpp", "-B", folder, *flags])
    run(["cmake", "--build", folder, "--target", target, "--parallel", str(os.cpu_count() or 2)])
    return folder / "bin"


def run(command: Sequence[str | Path]) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"This failed, for the reason above: {' '.join(map(str, command))}")
