"""Reads the system prompt, messages, parameters and template of one of Ollama's models."""

import contextlib
import json
from pathlib import Path
from typing import Any, TypeVar, cast

from localspec.errors import LoadError, OptionError
from localspec.options import RequestOptions, request_options
from localspec.text.input import go_template
from localspec.text.input.chat_defaults import ChatDefaults
from localspec.text.input.messages import Message, messages_of
from localspec_registry.library.ollama import Manifest

_KNOWN_LAYERS = {"adapter", "projector", "system", "messages", "params", "template", "prompt"}
_SHARED_OPTIONS = {
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
}
# These affect only placement or speed, or tune mirostat, which is off. Our context grows by itself.
_WITHOUT_EFFECT = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_gqa", "numa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "draft_num_predict"),
    *("mirostat_tau", "mirostat_eta"),
}
_DISABLED_VALUES = {"mirostat": 0, "tfs_z": 1, "penalize_newline": True}

_Json = TypeVar("_Json", dict[str, Any], list[Any])


def read_defaults(name: str, manifest: Manifest) -> tuple[ChatDefaults, list[str]]:
    """The model's chat defaults, and notices about whatever cannot work as it does in Ollama."""
    if manifest.files("model"):
        raise LoadError(f"Ollama keeps {name} in several parts. Pull its GGUF files from the hub.")
    unused = [f"{kind:.40} layer" for kind, _ in manifest.layers if kind not in _KNOWN_LAYERS]
    if len(manifest.files("projector")) > 1:
        unused.append("second projector")
    system, messages, options = "", list[Message](), RequestOptions()
    for kind, path in manifest.layers:
        if kind == "system":
            system = _text(name, path)
        elif kind == "messages":
            messages = _messages(name, path)
        elif kind == "params":
            options, left = _options(_json(name, path, dict))
            unused += left
    template, notices = _template(name, manifest)
    if unused:
        notices.append(
            f"{name} may answer differently in Ollama, as these are not used here: "
            f"{', '.join(dict.fromkeys(unused))}."
        )
    return ChatDefaults(system, tuple(messages), template, options), notices


def _options(parameters: dict[str, Any]) -> tuple[RequestOptions, list[str]]:
    """Ollama's parameters as request options, and a description of each that is unsupported."""
    options, unused = dict[str, Any](), []
    for name, given in parameters.items():
        if name in _WITHOUT_EFFECT or given is None or given == _DISABLED_VALUES.get(name):
            continue
        option, value = "max_tokens" if name == "num_predict" else name, given
        if name in ("num_predict", "top_k") and type(given) is int and given <= 0:
            value = -1
        if name == "stop" and isinstance(given, list):
            value = [text for text in given if text != ""]
        if name in _SHARED_OPTIONS:
            with contextlib.suppress(OptionError):
                options[option] = dict(request_options({option: value}))[option]
                continue
        unused.append(f"parameter {name:.40} {json.dumps(given):.40}")
    return cast(RequestOptions, options), unused


def _template(name: str, manifest: Manifest) -> tuple[str | None, list[str]]:
    instead = "so the template in the model's file is used instead."
    sources = [_text(name, path) for path in manifest.files("template", "prompt")]
    config = _json(name, manifest.config, dict) if manifest.config else {}
    # For these, Ollama ignores the Go template and uses its own code.
    if config.get("renderer") or config.get("model_family") in ("gptoss", "gpt-oss"):
        return None, [f"The chat format of {name} is built into Ollama, {instead}"]
    try:
        return go_template.to_jinja(sources[-1]) if sources and sources[-1] else None, []
    except go_template.UnsupportedTemplateError as error:
        return None, [f"Ollama's template for {name} {error}, {instead}"]


def _messages(name: str, path: Path) -> list[Message]:
    stored = _json(name, path, list)
    try:
        return messages_of(stored, None) if stored else []
    except OptionError as error:
        raise _unreadable(name, path, "it holds no chat") from error


def _json(name: str, path: Path, kind: type[_Json]) -> _Json:
    try:
        if isinstance(value := json.loads(_text(name, path)), kind):
            return value
    except (ValueError, RecursionError):
        pass
    raise _unreadable(name, path, "it is damaged")


def _text(name: str, path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError as error:
        raise _unreadable(name, path, error.strerror) from error


def _unreadable(name: str, path: Path, cause: str | None) -> LoadError:
    return LoadError(
        f"Cannot read {path}, a part of {name}: {cause}. Pull or create the model again in Ollama."
    )
