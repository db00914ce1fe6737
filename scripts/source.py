"""Fetches the source package of the pinned llama-cpp-python. Standard library only.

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
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

ROOT = Path(__file__).resolve().parent.parent
_LONG_PATHS = ("vendor/llama.cpp/ui/", "vendor/llama.cpp/examples/")


class BuildError(Exception):
    """A build failed. The message gives the cause, and says what to do."""


def requirement(name: str = "llama-cpp-python") -> str:
    """A package with its pin, as `pyproject.toml` has it."""
    pin = re.search(rf'"({name}==.+?)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert pin
    return pin[1]


def binding_version() -> str:
    return requirement().partition("==")[2]


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "localspec-build"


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
                f"{done.stderr}\npip could not download the source of {requirement()}, which "
                "localspec's C++ is built with. Fix that, then install localspec again."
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
    return subprocess.run(command, capture_output=True, encoding="locale", errors="replace")
