"""Carries numbers through llama.cpp's Jinja, which wraps large integers and rounds fractions."""

import json
import re
import secrets
from typing import Any


class NumberPlaceholders:
    """Puts integers that no text holds in the place of such values, and the values back later."""

    def __init__(self) -> None:
        self._prefix = str(10**10 + secrets.randbelow(9 * 10**10))
        self._texts: list[str] = []

    def hide(self, value: Any, fractions: bool = False, nulls: bool = False) -> Any:
        """`nulls` is for Gemma 4's template, which would write None as nothing."""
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
