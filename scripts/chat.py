"""Compiles the shim for llama.cpp's chat templates and parsers. Standard library only.

`python -m scripts.chat` rebuilds it in the checkout, with warnings as errors.
"""

import argparse
import hashlib
import os
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import kernels
from scripts.source import ROOT, BuildError, headers

SOURCES = ROOT / "localspec/backend/chat"
# The wheel may be installed later, and a manylinux2014 one has libstdc++'s older strings.
_LIBRARIES: dict[str, list[str]] = {"libchat.so": []}
if sys.platform == "linux":
    _LIBRARIES["libchat-old.so"] = ["-D_GLIBCXX_USE_CXX11_ABI=0"]


def sources_digest() -> str:
    files = Path(__file__), SOURCES / "shim.cpp"
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def is_stale() -> bool:
    """Whether the checkout's libraries are missing, or are of other sources."""
    built = all((SOURCES / name).exists() for name in (*_LIBRARIES, kernels.RECORD))
    return not (built and sources_digest() in (SOURCES / kernels.RECORD).read_text())


def build(folder: Path, flags: Sequence[str] = (), python: str = sys.executable) -> str | None:
    """Writes the libraries and their record. If it cannot, the record and the result say why."""
    return kernels.recorded(
        folder, _LIBRARIES, sources_digest(), lambda: _compile(folder, flags, python)
    )


def _compile(folder: Path, flags: Sequence[str], python: str) -> None:
    if os.name != "posix":
        raise BuildError(f"there is none for {platform.system()}.")
    compiler = kernels.find_compiler()
    flags = ["-O1", "-isystem", str(headers(python)), *kernels.LATE_BINDING, *flags]

    def one(name: str) -> None:
        unit = kernels.Unit(SOURCES / "shim.cpp", _LIBRARIES[name])
        kernels.link(compiler, [unit], flags, folder / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(one, _LIBRARIES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=SOURCES)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    sys.exit(build(folder, kernels.STRICT))


if __name__ == "__main__":
    main()
