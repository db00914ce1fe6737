"""What the tests must do in another way on Windows, or leave out."""

import ctypes
import sys
from pathlib import Path

import psutil
import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def wine_lacks(what):
    """For a test that real Windows can run."""
    return pytest.mark.skipif(WINE, reason=f"Wine has no {what}")


changes_a_loaded_file = windows_lacks("way to move, delete or cut short a file that is in use")
only_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows has this")


def held_files(paths, pid=None):
    """Those that the process has open or mapped. On Windows, any process's open files count."""
    process = psutil.Process(pid)
    mapped = process.memory_maps() if hasattr(process, "memory_maps") else []  # macOS has none.
    # On Windows, `open_files` kills threads that may hold a lock, which hangs this process.
    held = [each.path for each in (*mapped, *([] if WINDOWS else process.open_files()))]
    return [
        path
        for path in paths
        if any(Path(name).parts[-2:] == path.parts[-2:] for name in held)
        or (WINDOWS and not _opens_alone(path))
    ]


def _opens_alone(path):
    import win32file
    import winerror

    try:
        access, no_sharing = win32file.GENERIC_READ, 0
        win32file.CreateFile(str(path), access, no_sharing, None, win32file.OPEN_EXISTING, 0, None)
    except win32file.error as error:
        if error.winerror != winerror.ERROR_SHARING_VIOLATION:
            raise
        return False
    return True


def is_private(path):
    """Whether only its owner, and the system, may use it."""
    if not WINDOWS:
        return path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    import win32api
    import win32security as security

    found = security.GetFileSecurity(str(path), security.DACL_SECURITY_INFORMATION)
    rules = found.GetSecurityDescriptorDacl()
    allowed = {str(rules.GetAce(index)[-1]) for index in range(rules.GetAceCount())}
    token = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_QUERY)
    user = security.GetTokenInformation(token, security.TokenUser)[0]
    return allowed == {str(user), str(security.CreateWellKnownSid(security.WinLocalSystemSid))}
