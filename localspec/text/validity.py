"""Checks a finished call, since a grammar enforces only part of a schema."""

import json
from collections.abc import Mapping

from localspec.backend.chat import shim
from localspec.backend.chat.host import schema_fault
from localspec.backend.guarded import Failure


def fault(name: str, arguments: str, schemas: Mapping[str, str]) -> str:
    """Why the call is not valid, as a clause. Empty if it is.

    `schemas` has the JSON of each tool's parameters.
    """
    if name not in schemas:
        return "there is no such tool"
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return "its arguments are not JSON"
    # A schema's patterns and references can take any time.
    try:
        return shim.process.call(shim.SECONDS, schema_fault, arguments, schemas[name])
    except Failure as failure:
        return f"its schema cannot be checked, as {failure.reason:.300}"
