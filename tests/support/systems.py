"""What the tests must do in another way on Windows, or leave out."""

import ctypes
import sys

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
