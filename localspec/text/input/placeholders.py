"""Carries numbers through llama.cpp's Jinja, which overflows large integers and rounds floats."""

import json
import re
import secrets
from typing import Any


class NumberPlaceholders:
    """Replaces such numbers with random integers before rendering, and restores them after it."""

    def __init__(self) -> None:
        self._prefix = str(10**10 + secrets.randbelow(9 * 10**10))
        self._texts: list[str] = []

    def hide(self, value: Any, fractions: bool = False, nulls: bool = False) -> Any:
        """A copy of JSON data with placeholders. Gemma 4's template also needs them for `nulls`."""
        if isinstance(value, dict):
            return {key: self.hide(each, fractions, nulls) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(each, fractions, nulls) for each in value]
        large = isinstance(value, int) and not -(2**63) <= value < 2**63
        if not (large or (fractions and isinstance(value, float)) or (nulls and value is None)):
            return value
        self._texts.append(json.dumps(value))
        return int(f"{self._prefix}{len(self._texts) - 1:07}")

    def restore(self, rendered: str) -> str:
        if not self._texts:
            return rendered
        return re.sub(rf"{self._prefix}(\d{{7}})", lambda at: self._texts[int(at[1])], rendered)
