"""Validates `chat_template_kwargs`, the variables that a request gives its chat template."""

import json
from typing import Any

from localspec.errors import OptionError
from localspec.options import EFFORTS, RequestOptions

_RESERVED = {
    "messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "raise_exception",
    "strftime_now", "namespace", "range",
}  # fmt: skip


def variables_of(options: RequestOptions) -> tuple[bool | str | None, dict[str, Any]]:
    """`think`, which `enable_thinking` and `reasoning_effort` also set, and the other variables."""
    given = options["chat_template_kwargs"] or {}
    try:
        variables = json.loads(json.dumps(dict(given), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(
            f"chat_template_kwargs must hold only JSON values: {error!s:.200}. Convert them."
        ) from error
    if reserved := sorted(_RESERVED & variables.keys()):
        raise OptionError(
            f"chat_template_kwargs cannot set {reserved[0]}, which localspec gives the template "
            "itself. Leave it out."
        )
    think, switch = options["think"], variables.pop("enable_thinking", None)
    if not isinstance(switch, bool | None):
        raise OptionError(f"enable_thinking must be true or false, not {switch!r:.60}.")
    if None not in (think, switch) and bool(think) != switch:
        raise OptionError("think and enable_thinking disagree. Give only one of them.")
    if think is None and switch is not False and variables.get("reasoning_effort") in EFFORTS:
        return variables.pop("reasoning_effort"), variables
    return switch if think is None else think, variables
