"""Reads the system prompt, messages, parameters and template of one of Ollama's models."""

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
_SAME_OPTIONS = {
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
}
# These say where and how fast it runs, or tune what is off. Our context grows as it is needed.
_WITHOUT_EFFECT = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_gqa", "numa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "draft_num_predict"),
    *("mirostat_tau", "mirostat_eta"),
}
_OFF = {"mirostat": 0, "tfs_z": 1, "penalize_newline": True}

_Json = TypeVar("_Json", dict[str, Any], list[Any])


def read_defaults(name: str, manifest: Manifest) -> tuple[ChatDefaults, list[str]]:
    """The defaults, and a notice for all that cannot be as it is in Ollama."""
    if manifest.files("model"):
        raise LoadError(f"Ollama keeps {name} in several parts. Pull its GGUF files from the hub.")
    unused = [f"{kind:.40} layer" for kind, _ in manifest.layers if kind not in _KNOWN_LAYERS]
    unused += ["second projector"] * (len(manifest.files("projector")) > 1)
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
    """Those that we have, and the others in words."""
    options, unused = dict[str, Any](), []
    for name, value in parameters.items():
        if name in _WITHOUT_EFFECT or value is None or value == _OFF.get(name):
            continue
        ours = {"max_tokens" if name == "num_predict" else name: value}
        if name in ("num_predict", "top_k") and type(value) is int and value <= 0:
            ours = dict.fromkeys(ours, -1)
        if name == "stop" and isinstance(value, list):
            ours = {name: [text for text in value if text != ""]}
        try:
            if name in _SAME_OPTIONS or name == "num_predict":
                checked = dict(request_options(ours))
                options |= {key: checked[key] for key in ours}
                continue
        except OptionError:
            pass
        unused.append(f"parameter {name:.40} {json.dumps(value):.40}")
    return cast(RequestOptions, options), unused


def _template(name: str, manifest: Manifest) -> tuple[str | None, list[str]]:
    instead = "so the template in the model's file is used instead."
    sources = [_text(name, path) for path in manifest.files("template", "prompt")]
    config = _json(name, manifest.config, dict) if manifest.config else {}
    # Ollama's own code then writes or reads the format, after the publisher's template.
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
