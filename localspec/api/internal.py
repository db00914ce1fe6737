"""What localspec's own front ends may use beside the public names. Nothing here is public."""

import dataclasses
from typing import Any

from localspec.api.model import Model, engine_of
from localspec.api.reply import Reply
from localspec.options import request_options
from localspec.text.input.messages import Prompt


def chat(model: Model, messages: Prompt, label: str | None, **options: Any) -> Reply:
    """`Model.chat`, cached under `label`. With None, the prompt is never written to disk."""
    checked = request_options(engine_of(model).sampling | options)
    return model._reply(model._encoded(messages, None, checked), checked, label)


def prefill(model: Model, messages: Prompt, label: str | None = "", **options: Any) -> Reply:
    """A reply of no tokens, which leaves the prompt in the KV cache for a later request."""
    encoded = model._encoded(messages, None, request_options(options))
    prompt = dataclasses.replace(encoded, grammar=None, parser_params=None)
    return model._reply(prompt, request_options({}), label, prefill_only=True)


def grow_context(model: Model, tokens: int) -> None:
    """Grows an automatic context to this size, or as near to it as it can."""
    engine_of(model).reserve(tokens)
