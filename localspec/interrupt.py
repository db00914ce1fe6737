"""A flag that stops a request, even in the middle of a pass."""

import ctypes


class Interrupted(Exception):
    """Raised in place of a pass's result once its request's flag is set."""


class Interrupt:
    """Safe to set from any thread. `buffer` is a C string that is empty until then."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(2)

    def set(self) -> None:
        self.buffer.value = b"1"

    def is_set(self) -> bool:
        return bool(self.buffer.value)
