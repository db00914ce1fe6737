"""The one request that every dialect is translated to, and the fields that they share."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import AliasChoices, Field

from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.options import RequestOptions, declared
from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json, RequestObject, unsupported
from localspec.server.names import Preset

MAX_CHOICES = 16
# An allow-list, since other options name files on this machine.
OPTIONS = frozenset(
    {name for name, option in declared(RequestOptions).items() if option.in_chat}
    | {"stop", "grammar", "json_schema", "think", "thinking_budget", "truncate"}
    | {"ignore_eos", "skip_special_tokens"}
)
# The owner's chats and scripts have no salt, so no client's prompt can be matched with theirs.
_SALT = "server:"
# llama.cpp's samplers in their order, each with the options that turn it off.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": -1},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
# llama.cpp's `infill` sampler drops the tokens whose probability is below this.
_INFILL_THRESHOLD = 0.2


@dataclass(frozen=True)
class RawPrompt:
    """A prompt without the template, as `Model.complete` takes it."""

    text: str | Sequence[int]
    suffix: str | None = None
    files: Mapping[str, str] | None = None


@dataclass(frozen=True)
class GenerateRequest:
    """Each of `prompts`, which are raw or messages in OpenAI's shape, gets `n` replies.

    `options` are the API's. They win over a preset's, and those over the route's `defaults`.
    `instructions` end the user's last message, and `context` is a size that the client asks for.
    """

    model: str
    prompts: Sequence[list[Json] | RawPrompt]
    options: Json
    stream: bool
    n: int = 1
    keep_alive: float | None = None
    defaults: Json = field(default_factory=dict)
    instructions: str = ""
    context: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.n * len(self.prompts) <= MAX_CHOICES:
            raise APIError(400, f"`n` times the prompts must be from 1 to {MAX_CHOICES}.", "n")

    @property
    def prefill_only(self) -> bool:
        """A reply of no tokens is asked for only to have its prompt cached."""
        limit = self.options.get("max_tokens")
        return type(limit) is int and limit == 0

    def start(self, model: Model, preset: Preset, truncate: bool | None) -> Iterator[Reply]:
        """`truncate` is the server's flag. True is a default, and False a ban."""
        options: Json = {"truncate": bool(truncate), **self.defaults, **preset.options}
        options |= self.options
        options["cache_salt"] = _SALT + self.options.get("cache_salt", "")
        if truncate is False:
            options["truncate"] = False
        if self.prefill_only:
            options["max_tokens"] = 1
        for prompt, draw in itertools.product(self.prompts, range(self.n)):
            own = dict(options)
            if draw and own.get("seed") not in (None, -1):
                own["seed"] = (own["seed"] + draw) % 2**64
            if isinstance(prompt, RawPrompt):
                infill: Json = {"suffix": prompt.suffix, "files": prompt.files}
                yield model.complete(prompt.text, special=prompt.suffix is None, **infill, **own)
            else:
                has_system = any(message["role"] == "system" for message in prompt[:1])
                system = "" if has_system else preset.system
                yield model.chat(self._messages(prompt, system, model), **own)

    def _messages(self, given: list[Json], system: str, model: Model) -> list[Json]:
        messages = [{"role": "system", "content": system}] * bool(system) + given
        asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if self.instructions and asked:
            # As a turn of their own they would stay when `truncate` drops the question.
            messages[asked[-1]] = _followed_by(messages[asked[-1]], self.instructions)
        elif self.instructions:
            messages.append({"role": "user", "content": self.instructions})
        return [_readable(each, model) if each["role"] == "tool" else each for each in messages]


class TemplateVariables(RequestObject):
    """A template's variables, of which these two mean `think`."""

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    def ignored(self) -> Iterator[str]:
        return iter(())


class SamplingFields(RequestObject):
    """Our own options, under the API's names and other servers', and those of theirs we lack."""

    passed = OPTIONS
    neutral = RequestObject.neutral | {
        # llama.cpp's
        "tfs_z": (1,),
        "dynatemp_range": (0,),
        "mirostat": (0,),
        "adaptive_target": (-1,),
        "min_keep": (0, 1),
        "lora": ([],),
        "grammar_lazy": (False,),
        "grammar_triggers": ([],),
        "preserved_tokens": ([],),
        "post_sampling_probs": (False,),
        "reasoning_format": ("auto", "deepseek"),
        "reasoning_control": (False,),
        "reasoning_budget_message": ("",),
        "reasoning_budget_start_tag": (),
        "reasoning_budget_end_tag": (),
        "reasoning_budget_end_tags": (),
        # vLLM's
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "include_stop_str_in_output": (False,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "use_beam_search": (False,),
        "truncate_prompt_tokens": (),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }
    n_predict: int | None = Field(
        default=None, validation_alias=AliasChoices("n_predict", "num_predict")
    )
    max_completion_tokens: int | None = Field(default=None, ge=-1)
    repetition_penalty: float | None = None
    reasoning_budget_tokens: int | None = Field(
        default=None,
        ge=-1,
        validation_alias=AliasChoices(
            "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
        ),
    )
    logit_bias: Json | Items[Items[Any]] = Field(default_factory=dict)
    samplers: Items[str] | None = None
    cache_salt: str | None = None
    chat_template_kwargs: TemplateVariables = TemplateVariables()

    def sampling(self, **translated: object) -> Json:
        """With those of `translated` that are not None, which win."""
        limit, switches = self.n_predict, self.chat_template_kwargs
        shared = {
            # -2 means until the context is full.
            "max_tokens": self.max_completion_tokens if limit is None else max(limit, -1),
            "repeat_penalty": self.repetition_penalty,
            "thinking_budget": self.reasoning_budget_tokens,
            "logit_bias": _bias_of(self.logit_bias),
            "cache_salt": self.cache_salt,
            "chat_template_kwargs": switches.model_extra or None,
            "think": effort_of(switches.reasoning_effort) if switches.reasoning_effort else None,
        }
        given = {k: v for k, v in (self.model_extra or {}).items() if k in self.passed}
        for source in shared, translated:
            given |= {name: value for name, value in source.items() if value is not None}
        if switches.enable_thinking is False or (switches.enable_thinking and "think" not in given):
            given["think"] = switches.enable_thinking
        if self.samplers is not None:
            given |= _only(self.samplers)
        if isinstance(given.get("stop"), list):
            given["stop"] = [text for text in given["stop"] if text != ""]
        return given | {name: None for name in ("stop", "grammar") if given.get(name) == ""}


class GenerateBody(Body, SamplingFields):
    """A route declares those of `neutral` that it serves."""

    neutral = SamplingFields.neutral | {
        "n": (1,),
        "n_cmpl": (1,),
        "n_probs": (0,),
        "n_indent": (0,),
        "t_max_predict_ms": (0, -1),
        "echo": (False,),
        "tools": ([],),
        "response_format": ({"type": "text"},),
        "image_data": ([],),
        "extra_params": ({},),
        "chat_template": ("",),
        "documents": ([],),
        "prompt_logprobs": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }
    stream: bool = False


def _only(samplers: list[str]) -> Json:
    """The options that turn all other samplers off. `infill` gets its nearest `min_p`."""
    named = ["typ_p" if name == "typical_p" else name for name in samplers if name != "infill"]
    if named != [name for name in _SAMPLERS if name in named]:
        raise unsupported("samplers", f" but from {', '.join(_SAMPLERS)}, in that order")
    off = {k: v for name, own in _SAMPLERS.items() if name not in named for k, v in own.items()}
    return off | ({"min_p": _INFILL_THRESHOLD} if "infill" in samplers else {})


def unreadable_note(what: str) -> str:
    """Stands in a tool's result. An agent sends that with every later turn, and must go on."""
    return f"[The tool gave {what}, which this model cannot read.]"


def _followed_by(message: Json, text: str) -> Json:
    content = message["content"] or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": f"\n\n{text}"}]}
    return message | {"content": f"{content}\n\n{text}"}


def _readable(result: Json, model: Model) -> Json:
    if not isinstance(result["content"], list):
        return result
    sees = "images" in model.capabilities

    def read(part: Json) -> str | Json:
        if "text" in part:
            return str(part["text"])
        seen = sees and part["image_url"]["url"].startswith("data:")
        return part if seen else unreadable_note("an image")

    return result | {"content": content_of(map(read, result["content"]))}


def content_of(parts: Iterable[str | Json]) -> str | list[Json]:
    """Texts that follow each other are joined by a line break, as llama.cpp does."""
    joined: list[Json] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        own: list[Any] = list(run)
        joined += [{"type": "text", "text": "\n".join(own)}] if is_text else own
    return joined if any("text" not in p for p in joined) else "".join(p["text"] for p in joined)


def image_part(url: str) -> Json:
    """The API takes a data URL and no other."""
    return {"type": "image_url", "image_url": {"url": url}}


def inline_image_part(data: str) -> Json:
    """An image in base64, whose format its first bytes tell."""
    return image_part(data if data.startswith("data:") else f"data:image/*;base64,{data}")


def forget_reasoning(messages: list[Json], after: int) -> None:
    """Clears the reasoning that so many of the user's messages follow."""
    for message in reversed(messages):
        if after <= 0 and "reasoning_content" in message:
            message["reasoning_content"] = ""
        after -= message["role"] == "user"


def tool_call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_definition(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def among(tools: list[Json], names: Sequence[str]) -> list[Json]:
    """The tools that a `tool_choice` of `allowed_tools` names."""
    offered = {each["function"]["name"]: each for each in tools}
    if unknown := [name for name in names if name not in offered]:
        problem = f"`tool_choice` allows {unknown[0]!r:.80}, which is not in `tools`."
        raise APIError(400, f"{problem} Add it there.", "tool_choice")
    return [each for name, each in offered.items() if name in names]


def forced_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def effort_of(effort: str | None) -> bool | str | None:
    return False if effort == "none" else effort


def _bias_of(given: Json | list[list[Any]]) -> dict[int, object] | None:
    """llama.cpp's clients give pairs, and ban a token with false."""
    pairs = list(given.items()) if isinstance(given, dict) else given
    if not all(len(pair) == 2 and re.fullmatch("[0-9]{1,9}", str(pair[0])) for pair in pairs):
        raise APIError(400, "`logit_bias` must map token ids to numbers.", "logit_bias")
    return {int(token): -100 if bias is False else bias for token, bias in pairs} or None
