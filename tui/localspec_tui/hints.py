"""Remembers the advice that is given only once on a machine."""

from localspec_registry.storage import Cache

_GIVEN = Cache("hints", version=1)


def is_new(hint: str) -> bool:
    """Whether the hint has not been given before; from now on, it has."""
    if hint in _GIVEN.read():
        return False
    _GIVEN.update({hint: True})
    return True
