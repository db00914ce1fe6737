"""Reads the sampling options that a model's file recommends."""

import contextlib
from collections.abc import Callable
from typing import cast

from localspec.options import RequestOptions, declared

# Our options, by their names under `general.sampling`.
_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def sampling_defaults(metadata: Callable[[str], str]) -> RequestOptions:
    """Leaves out any that are out of range. `metadata` returns a key's value as text."""
    defaults: dict[str, float] = {}
    for key, name in _OPTIONS.items():
        values = declared(RequestOptions)[name].values
        with contextlib.suppress(ValueError):
            value = values.flag(metadata(f"general.sampling.{key}"))
            # llama.cpp turns top-k off with any number below 1.
            value = max(0, value) if name == "top_k" else value
            if values.allows(value):
                defaults[name] = value
    return cast(RequestOptions, defaults)
