"""Prepares the standard streams, which may be closed, full or no longer read."""

import errno
import io
import os
import sys
from typing import Any

from localspec_registry.errors import LocalspecError


class _Redirected(io.FileIO):
    """A redirected stream. After a failure it writes nowhere, so that nothing fails at exit."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self.fileno() == 2:
                return len(data)
            # Windows reports a closed pipe as an invalid argument.
            if error.errno in (errno.EPIPE, errno.EINVAL):
                raise SystemExit(0) from None
            raise LocalspecError(
                f"Cannot write the output: {error.strerror}. Check where it is redirected."
            ) from None


def prepare() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            # The next file to be opened would otherwise get its number. Writing to this one fails.
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)
        if number == 0:
            sys.stdin = stream or open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        elif stream and stream.isatty():
            stream.reconfigure(errors="replace")
        else:
            raw = io.BufferedWriter(_Redirected(number, "w", closefd=False))
            # The same bytes on every system: Windows would change the line ends of a model's text.
            setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "replace", "\n", line_buffering=True))
