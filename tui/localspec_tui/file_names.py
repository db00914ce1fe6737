"""The names to try for a new file that must not replace another."""

import itertools
from collections.abc import Iterator


def numbered(stem: str, suffix: str) -> Iterator[str]:
    yield f"{stem}{suffix}"
    yield from (f"{stem}-{number}{suffix}" for number in itertools.count(2))
