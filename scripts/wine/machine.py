"""A Windows machine that has Python and nothing else: a Wine prefix in the build cache."""

import contextlib
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts import llama, source
from scripts.wine.binding import COMPILER

PACKAGES = (
    *("wine", "wine64", "wine64-preloader"),
    *("g++-mingw-w64-x86-64-posix", "cmake", "ninja-build"),
)
# Debian's Wine runs without its preloader. But then Linux may put the heap of a new process at an
# address that Windows reserves, and about one process in 500 fails to start, with error 1359.
_LOADER, _PRELOADER = Path("/usr/lib/wine/wine64"), Path("/usr/lib/wine/wine64-preloader")
# Python 3.12 crashes in `platform.platform()` under Wine 8.
PYTHON = "python=3.11"
_HERE = Path(__file__).parent
# Which of Wine's libraries (builtin) and ours or Python's (native) each program gets. NumPy crashes
# in Wine's own C runtime.
_OVERRIDES = {
    "DllOverrides": {"ucrtbase": "native,builtin", "version": "builtin"},
    r"AppDefaults\zig.exe\DllOverrides": {"version": "native"},
}
# Windows's programs get no other variables of this machine than these, and the certificates.
_PASSED_ON = ("PATH", "HOME", "USER", "CI", "PIP_INDEX_URL", "http_proxy", "https_proxy")
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE")
# The first line that `faulthandler` prints when its time has run out.
_HANG_REPORT = re.compile(rb"Timeout \(\d+:\d\d:\d\d\)!")


class Machine:
    def __init__(self) -> None:
        self._prefix = source.cache_folder() / f"wine-{llama.digest(PYTHON)}"
        self.drive = self._prefix / "drive_c"
        self.python = self.drive / "Python/python.exe"
        self._environment = {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            **{name: self.path(os.environ[name]) for name in _CERTIFICATES if name in os.environ},
            "LANG": "C.UTF-8",
            # Threads that spin while they wait take the cores from the other tests.
            "OMP_WAIT_POLICY": "passive",
            "NO_PROXY": "127.0.0.1",
            # Most of the installed modules are never imported.
            "PIP_COMPILE": "0",
            "WINEPREFIX": str(self._prefix),
            "WINEDEBUG": "-all",
            # No .NET, browser, menus or debugger's window. Each `stat` would ask the mount manager.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys=",
        }

    def path(self, path: str | Path) -> str:
        """What Windows calls a path of this machine."""
        path = Path(path).absolute()
        inside = path.is_relative_to(self.drive)
        spelled = f"C:/{path.relative_to(self.drive)}" if inside else f"Z:{path}"
        return spelled.replace("/", "\\")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts Wine's services, which would otherwise hold on to the first program's pipes.

        Every Windows program is ended afterwards, also if this process is told to end.
        """
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        install_packages()
        self._prefix.mkdir(parents=True, exist_ok=True)
        self._quietly("wineserver", "--persistent")
        try:
            self._quietly("wine", "winecfg", "-v", "win10")
            if not self.python.exists():
                self._install_python()
            self._mend_wine()
            yield
        finally:
            self._quietly("wineserver", "--kill")
            self._quietly("wineserver", "--wait")

    def start(
        self,
        command: Sequence[str | Path],
        folder: Path,
        settings: Mapping[str, str],
        stderr: int = subprocess.STDOUT,
    ) -> subprocess.Popen[bytes]:
        """Its streams are pipes, as Python under Wine cannot use this machine's files as such."""
        return subprocess.Popen(
            ["wine", *(self.path(word) if isinstance(word, Path) else word for word in command)],
            cwd=folder,
            env=self._environment | dict(settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )

    def run(
        self,
        command: Sequence[str | Path],
        folder: Path,
        settings: Mapping[str, str],
        silence: float = math.inf,
    ) -> None:
        """Shows the program's output, and exits if it fails or prints nothing for so long."""
        with self.start(command, folder, settings) as program:
            try:
                _show_output(program, silence)
            finally:
                program.kill()
        if program.returncode:
            sys.exit(f"This failed under Wine, for the reason above: {' '.join(map(str, command))}")

    def _quietly(self, *command: str) -> None:
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=self._environment, **streams)

    def _mend_wine(self) -> None:
        for code in _HERE.glob("*.c"):
            library = self.drive / f"windows/system32/{code.stem}.dll"
            llama.run([COMPILER.format("gcc"), "-shared", "-o", library, code, "-lntdll"])
        loading = 'import ctypes\nctypes.CDLL("overflow.dll").end_with_this_thread()\n'
        (self.python.parent / "Lib/sitecustomize.py").write_text(loading, "utf-8")
        for place, choices in _OVERRIDES.items():
            for name, choice in choices.items():
                key = rf"HKCU\Software\Wine\{place}"
                self._quietly("wine", "reg", "add", key, "/v", name, "/d", choice, "/f")

    def _install_python(self) -> None:
        if not shutil.which("micromamba"):
            sys.exit("Windows's Python comes from conda-forge. Put micromamba on the PATH.")
        scratch = self.drive / "new Python"
        shutil.rmtree(scratch, ignore_errors=True)
        channel = ("--override-channels", "-c", "conda-forge", "--platform", "win-64")
        llama.run(["micromamba", "create", "--yes", "--quiet", "-p", scratch, *channel, PYTHON])
        # As from python.org: no pip for Unix beside `Lib`, and the modules' libraries beside them.
        shutil.rmtree(scratch / "lib", ignore_errors=True)
        for needed in (scratch / "Library/bin").glob("*.dll"):
            shutil.copy(needed, scratch / "DLLs")
        scratch.rename(self.python.parent)


def _show_output(program: subprocess.Popen[bytes], silence: float) -> None:
    """Returns when the program ends, though a child that it has left may keep the pipe open.

    It also returns just after Python has reported a hang, as a hung process may fail to exit.
    """
    assert program.stdin
    assert program.stdout
    program.stdin.close()
    heard, latest, deadline = time.monotonic(), b"", math.inf
    while time.monotonic() - heard < silence:
        if time.monotonic() > deadline:
            print("\nIt hangs, in the place that is shown above.", flush=True)
            return
        ended = program.poll() is not None
        ready = select.select([program.stdout], [], [], 0 if ended else 1)[0]
        if ready and (output := os.read(program.stdout.fileno(), 1 << 16)):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            heard, latest = time.monotonic(), latest[-100:] + output
            if _HANG_REPORT.search(latest):
                deadline = min(deadline, heard + 5)
        elif ended:
            return
        elif ready:
            time.sleep(0.05)  # It has closed the pipe, and is about to end.
    print(f"\nIt has printed nothing for {silence:.0f} s.", flush=True)


def install_packages() -> None:
    programs = ("wine", "wineserver", COMPILER.format("g++"), "cmake", "ninja")
    if all(map(shutil.which, programs)) and (_PRELOADER.exists() or not _LOADER.exists()):
        return
    if sys.platform != "linux" or os.geteuid() or not shutil.which("apt-get"):
        sys.exit(f"Windows is tested on x86-64 Linux, with: {' '.join(PACKAGES)}. Install them.")
    llama.run(["apt-get", "update", "-qq"])
    quietly = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y", "-oDpkg::Use-Pty=0")
    llama.run([*quietly, "install", "--no-install-recommends", *PACKAGES])
