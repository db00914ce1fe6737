"""Checks the objects on the lines of a JSONL batch."""

import difflib
from collections.abc import Container, ValuesView
from typing import Any

from localspec import OptionError
from localspec.api.internal import jsonl
from localspec.options import LoadOptions, RequestOptions, declared

EXAMPLE = '{"prompt": "Hi"}'
_DEEPEST = 32
# Fields by which other programs shape a reply, and the keys that do so here.
_OTHERS_FIELDS = {
    "max_completion_tokens": "max_tokens", "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens", "max_length": "max_tokens", "n_predict": "max_tokens",
    "num_predict": "max_tokens", "response_format": "json_schema", "format": "json_schema",
    "schema": "json_schema", "guided_json": "json_schema", "structured_outputs": "json_schema",
    "guided_grammar": "grammar", "guided_regex": "grammar", "guided_choice": "grammar",
    "stop_sequences": "stop", "stop_token_ids": "stop", "system_prompt": "system",
    "instructions": "system", "reasoning_effort": "think", "enable_thinking": "think",
    "thinking": "think", "reasoning_budget": "thinking_budget", "functions": "tools",
    "function_call": "tool_choice", "repetition_penalty": "repeat_penalty", "temp": "temperature",
    "do_sample": "temperature", "top_logprobs": "logprobs", "n_probs": "logprobs",
    "truncation": "truncate", "image_url": "images", "history": "messages",
}  # fmt: skip
_NESTED = {"options", "body", "params", "parameters", "sampling_params", "extra_body"}
_UNSUPPORTED = {"n", "best_of", "num_beams", "min_tokens", "mirostat", "suffix", "chat_template"}
_OF_THE_COMMAND = {"model", "draft", "preset", "raw", "num_ctx", *declared(LoadOptions)}
KEYS = ["prompt", "messages", "system", *declared(RequestOptions)]


def object_of(line: jsonl.Line) -> dict[str, Any]:
    """The line's object. A string is its prompt."""
    request = line.parsed()
    if not isinstance(request, dict | str):
        raise OptionError(f"It must be an object, such as {EXAMPLE}, or a string.")
    if isinstance(request, str):
        return {"prompt": request}
    # Python reads JSON a little deeper than it can write it back.
    level = [value for key, value in request.items() if key not in KEYS or key == "prompt"]
    for _ in range(_DEEPEST):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [x for each in lists if isinstance(each, list | ValuesView) for x in each]
    if level:
        raise OptionError(f"A value is nested more than {_DEEPEST} deep. Use a simpler one.")
    return request


def refuse_near_options(own: dict[str, Any], model: str, chosen: Container[str]) -> None:
    """Refuses a key of the user's that may be meant to shape the reply, unless it is `chosen`."""
    for key, value in own.items():
        harmless = value is None or key in chosen or (key, value) in (("model", model), ("n", 1))
        if not harmless and (advice := _advice(key)):
            raise OptionError(f"A line cannot have the key {key!r:.60}. {advice}")


def _advice(key: str) -> str | None:
    name = key.strip().lower().replace("-", "_")
    if name in _OF_THE_COMMAND:
        return "It is set for the whole batch, on the command line. Remove or rename the key."
    if name in _NESTED:
        return "Put what it holds beside the prompt, or rename it."
    if name in _UNSUPPORTED:
        return "There is no such option. Remove or rename the key."
    for near in difflib.get_close_matches(name, [*KEYS, *_OTHERS_FIELDS], 1, cutoff=0.86):
        return f"Use {_OTHERS_FIELDS.get(near, near)}, or rename the key if it is only a note."
    return None
