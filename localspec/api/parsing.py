"""Turns a reply's answer into the object that its schema describes."""

import json
from typing import Any

from localspec.errors import ParseError
from localspec.events import FinishReason

# The start of an answer can be valid too, as that of a number is.
_UNFINISHED = {
    "length": "The reply was cut off. Raise max_tokens or the context, or ask for less.",
    "cancelled": "The reply was cancelled before its end. Ask again.",
    "tool_calls": "The reply calls a tool instead of answering. Answer the call first.",
}


def parsed_answer(text: str, reason: FinishReason | None, schema: object) -> Any:
    """A Pydantic model's validators run here. The grammar has enforced only its JSON schema."""
    if reason in _UNFINISHED:
        raise ParseError(_UNFINISHED[reason])
    try:
        return getattr(schema, "model_validate_json", json.loads)(text)
    except ValueError as error:
        raise ParseError(
            f"The reply does not fit its schema. Ask again, or read its text(). {error!s:.1000}"
        ) from error
