"""The one request that every dialect is translated to, and the fields that they share."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.options import RequestOptions, declared
from localspec.server.bodies import Body, Fields, Json
from localspec.server.names import Preset
from localspec.server.refusal import Refusal

MAX_CHOICES = 16
# An allow-list, since other options name files on this machine.
OPTIONS = frozenset(
    {name for name, option in declared(RequestOptions).items() if option.in_chat}
    | {"stop", "grammar", "json_schema", "think", "truncate"}
)


@dataclass(frozen=True)
class Raw:
    """A prompt without the template, as `Model.complete` takes it."""

    text: str | Sequence[int]
    suffix: str | None = None
    files: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Ask:
    """Each of `prompts`, which are raw or messages in OpenAI's shape, gets `n` replies.

    `options` are the API's. They win over a preset's, and those over the route's `defaults`.
    """

    model: str
    prompts: Sequence[list[Json] | Raw]
    options: Json
    stream: bool
    n: int = 1
    keep_alive: float | None = None
    defaults: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 1 <= self.n * len(self.prompts) <= MAX_CHOICES:
            raise Refusal(400, f"`n` times the prompts must be from 1 to {MAX_CHOICES}.", "n")

    def start(self, model: Model, preset: Preset, may_truncate: bool) -> Iterator[Reply]:
        # An agent shortens its own history when it overflows, and must know when that is.
        options: Json = {"truncate": not self.options.get("tools")} | self.defaults
        options |= {**preset.options, **self.options}
        if not may_truncate:
            options["truncate"] = False
        for prompt, draw in itertools.product(self.prompts, range(self.n)):
            own = dict(options)
            if draw and own.get("seed") not in (None, -1):
                own["seed"] = (own["seed"] + draw) % 2**64
            if isinstance(prompt, Raw):
                infill: Json = {"suffix": prompt.suffix, "files": prompt.files}
                yield model.complete(prompt.text, special=prompt.suffix is None, **infill, **own)
            else:
                has_system = any(message["role"] == "system" for message in prompt[:1])
                yield model.chat(prompt, None if has_system else preset.system, **own)


class Sampling(Fields):
    """Our own options, under the API's names, and the samplers of others that we lack."""

    passed = OPTIONS
    neutral = Fields.neutral | {
        "typical_p": (1,),
        "tfs_z": (1,),
        "top_n_sigma": (-1, 0),
        "dynatemp_range": (0,),
        "xtc_probability": (0,),
        "dry_multiplier": (0,),
        "mirostat": (0,),
        "ignore_eos": (False,),
    }

    def sampling(self, **translated: object) -> Json:
        """With those of `translated` that are not None, which win."""
        given = {k: v for k, v in (self.model_extra or {}).items() if k in self.passed}
        given |= {name: value for name, value in translated.items() if value is not None}
        if isinstance(given.get("stop"), list):
            given["stop"] = [text for text in given["stop"] if text != ""]
        return given | {name: None for name in ("stop", "grammar") if given.get(name) == ""}


class Generating(Body, Sampling):
    stream: bool = False


def content_of(parts: Iterable[str | Json]) -> str | list[Json]:
    """Texts that follow each other are joined by a line break, as llama.cpp does."""
    joined: list[Json] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        own: list[Any] = list(run)
        joined += [{"type": "text", "text": "\n".join(own)}] if is_text else own
    return joined if any("text" not in p for p in joined) else "".join(p["text"] for p in joined)


def image(url: str) -> Json:
    """The API takes a data URL and no other."""
    return {"type": "image_url", "image_url": {"url": url}}


def inline(data: str) -> Json:
    """An image in base64, whose format its first bytes tell."""
    return image(data if data.startswith("data:") else f"data:image/*;base64,{data}")


def call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str, description: str, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def forced(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def effort_of(effort: str | None) -> bool | str | None:
    return False if effort == "none" else effort


def bias_of(given: Json | list[list[Any]]) -> dict[int, object] | None:
    """llama.cpp's clients give pairs, and ban a token with false."""
    pairs = list(given.items()) if isinstance(given, dict) else given
    if not all(len(pair) == 2 and re.fullmatch("[0-9]{1,9}", str(pair[0])) for pair in pairs):
        raise Refusal(400, "`logit_bias` must map token ids to numbers.", "logit_bias")
    return {int(token): -100 if bias is False else bias for token, bias in pairs} or None
