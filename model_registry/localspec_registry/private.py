"""Makes files and folders that only their owner can read. Windows ignores modes."""

import contextlib
import os
import sys
from pathlib import Path


def opener(path: str | Path, flags: int) -> int:
    """For `open`, with a file that is new."""
    descriptor = os.open(path, flags, 0o600)
    _restrict(path)
    return descriptor


def touch(path: Path) -> None:
    os.close(opener(path, os.O_CREAT | os.O_WRONLY))


def mkdir(path: Path) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # It may exist already, and some file systems keep no modes.
        path.chmod(0o700)
    _restrict(path)


def restrict(path: Path) -> None:
    """For a file that exists already."""
    path.chmod(0o600)
    _restrict(path)


def _restrict(path: str | Path) -> None:
    """On Windows, replaces the access list that it has inherited. A FAT drive keeps none."""
    if sys.platform == "win32":
        import win32api
        import win32security as security

        token = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_QUERY)
        user = security.GetTokenInformation(token, security.TokenUser)[0]
        # Full access for this user and the system, also to what a folder will hold.
        rules = f"D:P(A;OICI;FA;;;{security.ConvertSidToStringSid(user)})(A;OICI;FA;;;SY)"
        access = security.ConvertStringSecurityDescriptorToSecurityDescriptor(rules, 1)
        with contextlib.suppress(win32api.error):
            security.SetFileSecurity(os.fspath(path), security.DACL_SECURITY_INFORMATION, access)
