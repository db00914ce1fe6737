"""Reads and checks the lines of a batch's file."""

import difflib
from collections.abc import ValuesView
from pathlib import Path
from typing import Any

from localspec import OptionError
from localspec.api.internal import jsonl
from localspec.options import LoadOptions, RequestOptions, declared

MAX_BYTES = 200_000_000
_DEEPEST_ID = 32
_EXAMPLE = '{"prompt": "Hi"}'
_CSV_HEADERS = {'"prompt"', '"prompts"', '"question"', '"questions"', '"text"', '"input"'}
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
_KEYS = ["prompt", "messages", "system", *declared(RequestOptions)]


def read_batch(source: Path) -> list[jsonl.Line]:
    """The lines, unless the file as a whole is of another format."""
    lines = jsonl.read_lines(source, MAX_BYTES)
    ends = {line.text[0] + line.text[-1] for line in lines}
    if not ends & {"{}", '""'} or lines[0].text in "[{":
        raise OptionError(
            f"{source} is not JSONL. Write each request on one line, as in {_EXAMPLE}."
        )
    # A quoted cell passes for a JSON string, in which a backslash would start an escape.
    headed = lines[0].text.lower() in _CSV_HEADERS
    if "{}" not in ends and (headed or source.suffix.lower() in (".csv", ".tsv")):
        sign = f"its header {lines[0].text}" if headed else "its name"
        raise OptionError(
            f"{source} is CSV by {sign}, and not JSONL. "
            f"Write each request on one line, as in {_EXAMPLE}."
        )
    return lines


def request_of(line: jsonl.Line) -> dict[str, Any]:
    """The line's object. A string is its prompt."""
    request = line.parsed()
    if not isinstance(request, dict | str):
        raise OptionError(f"It must be an object, such as {_EXAMPLE}, or a string.")
    if isinstance(request, str):
        return {"prompt": request}
    # Python reads JSON a little deeper than it can write it back.
    level = [request.get("id")]
    for _ in range(_DEEPEST_ID):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [x for each in lists if isinstance(each, list | ValuesView) for x in each]
    if level:
        raise OptionError(f"Its id is nested more than {_DEEPEST_ID} deep. Use a simpler one.")
    return request


def unused_keys(given: dict[str, Any], model: str) -> list[str]:
    """The keys that are only the user's notes. One that could shape the reply is refused."""
    others = [key for key in given if key != "id" and key not in _KEYS]
    for key in others:
        if (key, given[key]) not in (("model", model), ("n", 1)) and (advice := _advice(key)):
            raise OptionError(f"A line cannot have the key {key!r:.60}. {advice}")
    return others


def _advice(key: str) -> str | None:
    name = key.strip().lower().replace("-", "_")
    if name in _OF_THE_COMMAND:
        return "It is set for the whole batch, on the command line. Remove or rename the key."
    if name in _NESTED:
        return "Put what it holds beside the prompt, or rename it."
    if name in _UNSUPPORTED:
        return "There is no such option. Remove or rename the key."
    for near in difflib.get_close_matches(name, [*_KEYS, *_OTHERS_FIELDS], 1, cutoff=0.86):
        return f"Use {_OTHERS_FIELDS.get(near, near)}, or rename the key if it is only a note."
    return None
