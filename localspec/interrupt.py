"""A flag that stops a request, even in the middle of a pass."""

import ctypes


class Interrupted(Exception):
    """Raised in place of a pass's result once its request's flag is set."""


class Interrupt:
    """A flag that any thread may set, and that native code can read at `address`."""

    def __init__(self) -> None:
        self._flag = ctypes.c_bool()
        self.address = ctypes.addressof(self._flag)

    def set(self) -> None:
        self._flag.value = True

    def is_set(self) -> bool:
        return self._flag.value
