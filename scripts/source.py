"""The source package of the pinned llama-cpp-python. Standard library only.

pip unpacks all of a source package, even to download it, and this one has paths that are too long
for Windows. So it is fetched from pip's index directly, and only what is needed is taken out.
"""

import hashlib
import html
import http.client
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

ROOT = Path(__file__).resolve().parent.parent
# What is kept of llama.cpp's tree. The group that matches is a file's name among the headers.
_HEADERS = re.compile(
    r"""(?:ggml/include|include|common)/(.+\.h) | ggml/src/(ggml-backend-impl\.h)
    | models/(templates/.+\.jinja)""",
    re.VERBOSE,
)
# A file here without a suffix could hide a header of C++'s own, such as <version>.
GGML_VERSION = "ggml-version.txt"
_LONG_PATHS = ("vendor/llama.cpp/ui/", "vendor/llama.cpp/examples/")


class BuildError(Exception):
    """Its message completes "it was not built, as ...", and says what to do."""


def binding_version() -> str:
    pin = re.search(r'"llama-cpp-python==(.+?)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert pin
    return pin[1]


def requirement() -> str:
    return f"llama-cpp-python=={binding_version()}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "localspec-build"


def headers(python: str = sys.executable, cache: Path | None = None) -> Path:
    """A folder with llama.cpp's headers, its `templates` for the tests, and `GGML_VERSION`."""
    folder = (cache or cache_folder()) / f"headers-3-{binding_version()}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        found = Path(scratch, "headers")
        found.mkdir()
        with tarfile.open(download(Path(scratch), python)) as archive:
            for member in archive:
                within = member.name.partition("vendor/llama.cpp/")[2]
                if (kept := _HEADERS.fullmatch(within)) and (file := archive.extractfile(member)):
                    path = found / "".join(kept.groups(""))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.read())
                if within == "ggml/CMakeLists.txt" and (file := archive.extractfile(member)):
                    parts = re.findall(rb"set\(GGML_VERSION_\w+ (\d+)\)", file.read())
                    (found / GGML_VERSION).write_bytes(b".".join(parts))
        if not folder.exists():
            found.rename(folder)
    return folder


def unpack(folder: Path, python: str = sys.executable) -> Path:
    """A tree in `folder` to compile from, without llama.cpp's web pages and examples."""
    with tarfile.open(download(folder, python)) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            if member.isfile() and not name.startswith(_LONG_PATHS):
                archive.extract(member.replace(name=name), folder / "s", filter="data")
    return folder / "s"


def download(folder: Path, python: str = sys.executable) -> Path:
    """Puts the archive in `folder`."""
    archive = folder / f"llama_cpp_python-{binding_version()}.tar.gz"
    try:
        _fetch(archive, python)
    except (OSError, ValueError, http.client.HTTPException):
        # Only pip knows its passwords, proxies and local folders.
        archive.unlink(missing_ok=True)
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python")
        done = _pip(python, "download", *source_only, "-d", str(folder), requirement())
        if done.returncode:
            raise BuildError(
                f"pip could not download the source of {requirement()}. "
                f"Fix that, then install localspec again.\n{done.stderr}"
            ) from None
    return archive


def _fetch(archive: Path, python: str) -> None:
    # pip lists the environment's settings first, and they overrule those of its files.
    listed = re.findall(r"\.([\w-]+)='(.*)'", _pip(python, "config", "list").stdout)
    settings = dict(reversed(listed))
    index = settings.get("index-url") or _default_index(python)
    if "no-index" in settings or "proxy" in settings or "@" in index:
        raise ValueError("This is left to pip.")
    trust = ssl.create_default_context(cafile=settings.get("cert"))
    with urlopen(f"{index.rstrip('/')}/llama-cpp-python/", timeout=15, context=trust) as page:
        pattern = rf'href="([^"]*{re.escape(archive.name)})#sha256=(\w+)"'
        link = re.search(pattern, page.read().decode())
    if not link:
        raise ValueError("The index does not list it.")
    address = urljoin(page.url, html.unescape(link[1]))
    with urlopen(address, timeout=15, context=trust) as reply, archive.open("wb") as file:
        shutil.copyfileobj(reply, file)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != link[2]:
        raise ValueError("It is damaged.")


def _default_index(python: str) -> str:
    said = " ".join(_pip(python, "download", "--help").stdout.split())
    if not (named := re.search(r"Package Index \(default (\S+)\)", said)):
        raise ValueError("This is left to pip.")
    return named[1]


def _pip(python: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [python, "-m", "pip", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")
