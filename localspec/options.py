"""Declares the options of a request and of a load, for the Python API and all front ends."""

import difflib
import functools
import math
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast

from localspec.errors import OptionError

Speculation = Literal["auto", "off", "lookup"] | int
Layers = int | Literal["auto", "all"]
Tool = Mapping[str, Any] | Callable[..., Any]
Image = str | os.PathLike[str] | bytes
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Values:
    """The values that an option allows: in words, as a test, and as its flag's type, if any."""

    wanted: str
    allows: Callable[[Any], bool]
    flag: Any = str
    mixes_numbers_and_words: bool = False


@dataclass(frozen=True)
class Option:
    """An option's default, its values and its help. `in_chat` makes it a setting of the chat.

    If the default is None, None is allowed too.
    """

    default: Any
    values: Values
    help: str
    in_chat: bool = True


def _number(low: float, high: float) -> Values:
    def allows(value: object) -> bool:
        fitting = isinstance(value, int | float) and low <= value <= high
        return fitting and not isinstance(value, bool)

    return Values(f"a number from {low} to {high}", allows, float)


def _whole(low: int, high: float, *words: str) -> Values:
    def allows(value: object) -> bool:
        return (isinstance(value, int) and _number(low, high).allows(value)) or value in words

    bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    wanted = ", ".join([*words, f"{'or ' if words else ''}a whole number {bounds}"])
    return Values(wanted, allows, str if words else int, bool(words))


def _one_of(*words: str) -> Values:
    return Values(f"{', '.join(words[:-1])} or {words[-1]}", lambda value: value in words)


def _are_texts(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(text, str) and text for text in value)


def _list_of(wanted: str, *kinds: Any) -> Values:
    def allows(value: object) -> bool:
        return isinstance(value, list | tuple) and all(isinstance(each, kinds) for each in value)

    return Values(f"a list of {wanted}", allows, None)


def _is_bias(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        _whole(0, _COUNT).allows(token) and _PENALTY.allows(bias) for token, bias in value.items()
    )


def _are_breakers(value: Any) -> bool:
    """llama.cpp takes C strings, and would cut a longer list or a longer string."""
    if not (isinstance(value, list | tuple) and _are_texts(value) and len(value) <= 64):
        return False
    return all("\0" not in text and len(text.encode(errors="replace")) <= 40 for text in value)


def _text(flag: type) -> Values:
    return Values("a string", lambda value: isinstance(value, str), flag)


_COUNT, _SHARE, _PENALTY = 2**31 - 1, _number(0, 1), _number(-100, 100)
_LAYERS = _whole(-1, _COUNT, "auto", "all")
_WINDOW = _whole(-1, _COUNT)
_BREAKERS = Values("a list of at most 64 strings of 1 to 40 bytes", _are_breakers, list[str])
_SIZE = _whole(2, 2**24, "auto")
_CONTEXT = replace(_SIZE, allows=lambda value: value is None or _SIZE.allows(value))
_KV_TYPES = _one_of("auto", "f16", "f32", "bf16", "q8_0", "q4_0")
_STOPS = Values(
    "a string or a list of strings, none of them empty",
    lambda value: value != "" and _are_texts(value),
    list[str],
)
_SCHEMA = Values(
    "a dict or a Pydantic model",
    lambda value: isinstance(value, Mapping) or hasattr(value, "model_json_schema"),
)
_SWITCH = Values("true or false", lambda value: isinstance(value, bool), bool)
_WORKERS = Values(
    'a list such as ["HOST:PORT"]',
    lambda value: isinstance(value, list | tuple) and _are_texts(value),
    list[str],
)
_THINK = Values(
    f"true, false or an effort: {', '.join(EFFORTS)}",
    lambda value: isinstance(value, bool) or value in EFFORTS,
    bool,
)
_TOOLS = _list_of("schemas or functions", Mapping, Callable)
_CHOICE = Values(
    "auto, none, required or a tool's name", lambda value: isinstance(value, str | Mapping), None
)
_IMAGES = _list_of("paths or bytes", str, os.PathLike, bytes)
_BIAS = Values("a dict from token ids to numbers from -100 to 100", _is_bias, None)
_VARIABLES = Values(
    "a dict from names to JSON values",
    lambda value: isinstance(value, Mapping) and all(isinstance(name, str) for name in value),
    None,
)
_PATH = Values("a path", lambda value: isinstance(value, str | os.PathLike), str)
_ADAPTERS = Values(
    "a path or a list of paths",
    lambda value: _PATH.allows(value) or _list_of("", str, os.PathLike).allows(value),
    list[str],
)


class RequestOptions(TypedDict, total=False):
    """The keywords of `chat`, `complete` and `send`; `docs/api.md` describes them."""

    temperature: Annotated[float, Option(0.8, _number(0, 100), "0 is greedy.")]
    top_k: Annotated[int, Option(40, _whole(0, _COUNT), "Keep so many tokens; 0 keeps all.")]
    top_p: Annotated[float, Option(0.95, _SHARE, "Keep this much of the probability.")]
    min_p: Annotated[float, Option(0.05, _SHARE, "Drop tokens below this share of the best.")]
    typical_p: Annotated[float, Option(1.0, _SHARE, "Keep this much, the most typical first.")]
    top_n_sigma: Annotated[
        float,
        Option(-1.0, _number(-1, 100), "Keep logits so many deviations from the best; -1 is off."),
    ]
    xtc_probability: Annotated[
        float, Option(0.0, _SHARE, "How often XTC drops the likeliest tokens.")
    ]
    xtc_threshold: Annotated[
        float, Option(0.1, _SHARE, "XTC keeps only the last of the tokens this likely.")
    ]
    repeat_penalty: Annotated[float, Option(1.0, _number(0.01, 100), "1 is none.")]
    repeat_last_n: Annotated[
        int, Option(64, _WINDOW, "Tokens that repeat_penalty looks back; -1 is all.")
    ]
    presence_penalty: Annotated[float, Option(0.0, _PENALTY, "For a token that is in the reply.")]
    frequency_penalty: Annotated[float, Option(0.0, _PENALTY, "For each time that it is.")]
    dry_multiplier: Annotated[
        float, Option(0.0, _number(0, 100), "DRY's penalty for repeating a sequence; 0 is none.")
    ]
    dry_base: Annotated[
        float, Option(1.75, _number(1, 100), "Its factor for each further token repeated.")
    ]
    dry_allowed_length: Annotated[
        int, Option(2, _whole(0, _COUNT), "Tokens that DRY lets repeat freely.")
    ]
    dry_penalty_last_n: Annotated[
        int, Option(64, _WINDOW, "Tokens that DRY looks back; -1 is all.")
    ]
    dry_sequence_breakers: Annotated[
        Sequence[str], Option(("\n", ":", '"', "*"), _BREAKERS, "Text that ends a DRY sequence.")
    ]
    max_tokens: Annotated[int | None, Option(None, _whole(1, math.inf), "The longest reply.")]
    ignore_eos: Annotated[bool, Option(False, _SWITCH, "Never write an end token.", False)]
    skip_special_tokens: Annotated[
        bool, Option(True, _SWITCH, "Leave control tokens out of the text.", False)
    ]
    seed: Annotated[int | None, Option(None, _whole(-(2**63), 2**64 - 1), "Repeats a reply.")]
    stop: Annotated[
        str | Sequence[str] | None, Option(None, _STOPS, "End before this text.", False)
    ]
    json_schema: Annotated[
        Mapping[str, Any] | type | None,
        Option(None, _SCHEMA, "A schema's file, or its JSON.", False),
    ]
    grammar: Annotated[
        str | None, Option(None, _text(str), "A GBNF grammar's file, or its text.", False)
    ]
    prediction: Annotated[
        str | None, Option(None, _text(Path), "A file like the expected reply.", False)
    ]
    speculation: Annotated[
        Speculation,
        Option("auto", _whole(0, 32, "auto", "off", "lookup"), "auto, off, lookup or a length."),
    ]
    verify: Annotated[
        Literal["match", "rejection"],
        Option("match", _one_of("match", "rejection"), "match or rejection."),
    ]
    think: Annotated[
        bool | str | None, Option(None, _THINK, "Reason first. [default: the model's way]", False)
    ]
    thinking_budget: Annotated[
        int | None, Option(None, _whole(0, _COUNT), "The most tokens of reasoning.")
    ]
    tools: Annotated[Sequence[Tool] | None, Option(None, _TOOLS, "What it may call.", False)]
    tool_choice: Annotated[
        str | Mapping[str, Any], Option("auto", _CHOICE, "Whether it must call.", False)
    ]
    parallel_tool_calls: Annotated[
        bool, Option(True, replace(_SWITCH, flag=None), "Allow several calls in a reply.", False)
    ]
    images: Annotated[Sequence[Image] | None, Option(None, _IMAGES, "Pictures to look at.", False)]
    logprobs: Annotated[
        int | None,
        Option(None, replace(_whole(0, 20), flag=None), "Alternatives for each token.", False),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None, Option(None, _BIAS, "Added to these tokens' logits.", False)
    ]
    truncate: Annotated[
        bool, Option(False, _SWITCH, "Drop the oldest turns of a chat that does not fit.", False)
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, Option(None, _VARIABLES, "The template's variables.", False)
    ]
    cache_salt: Annotated[
        str | None,
        Option(None, replace(_text(str), flag=None), "Keeps its cached prompt apart.", False),
    ]


class LoadOptions(TypedDict, total=False):
    """The keywords of `load`; `docs/api.md` describes them."""

    context: Annotated[
        int | Literal["auto"] | None, Option("auto", _CONTEXT, "Tokens, or auto to grow as needed.")
    ]
    gpu_layers: Annotated[Layers, Option("auto", _LAYERS, "A number, all or auto.")]
    draft_gpu_layers: Annotated[Layers, Option("auto", _LAYERS, "The same for drafts.")]
    cpu_experts: Annotated[
        Layers, Option("auto", _LAYERS, "Layers whose experts stay on the CPU, all or auto.")
    ]
    gpu_reserve: Annotated[int, Option(1024, _whole(0, _COUNT), "MiB to leave free on each GPU.")]
    threads: Annotated[int | None, Option(None, _whole(1, 512), "CPU threads. [default: measured]")]
    kv_type: Annotated[str, Option("auto", _KV_TYPES, f"The cache's type: {_KV_TYPES.wanted}.")]
    flash_attention: Annotated[bool | None, Option(None, _SWITCH, "Force it on or off.")]
    rpc: Annotated[Sequence[str] | None, Option(None, _WORKERS, "A worker's HOST:PORT.")]
    kernels: Annotated[
        Literal["auto", "off"],
        Option("auto", _one_of("auto", "off"), "auto, or off for llama.cpp's own."),
    ]
    parallel: Annotated[int, Option(4, _whole(1, 16), "Replies that decode together.")]
    disk_cache: Annotated[
        int, Option(0, _whole(0, _COUNT), "Megabytes for long prompts on disk; 0 keeps none.")
    ]
    lora: Annotated[
        str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None,
        Option(None, _ADAPTERS, "A LoRA adapter's GGUF file."),
    ]
    projector: Annotated[
        str | os.PathLike[str] | None,
        Option(None, _PATH, "The file that reads images. [default: the model's own]"),
    ]


# What -1 means, as in llama.cpp: a random seed, no limit, and all tokens.
_MINUS_ONE = {"seed": None, "max_tokens": None, "thinking_budget": None, "top_k": 0}
_Kind = TypeVar("_Kind", RequestOptions, LoadOptions)


@functools.cache
def declared(kind: type) -> dict[str, Option]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def request_options(given: Mapping[str, Any]) -> RequestOptions:
    """The given options, validated, with every default filled in."""
    unset = {name: meant for name, meant in _MINUS_ONE.items() if given.get(name) == -1}
    options = _completed(RequestOptions, {**given, **unset})
    if options["json_schema"] is not None and options["grammar"] is not None:
        raise OptionError("Give either json_schema or grammar, not both.")
    stop = options["stop"]
    options["stop"] = (stop,) if isinstance(stop, str) else tuple(stop or ())
    return options


def load_options(given: Mapping[str, Any]) -> LoadOptions:
    """The given options, validated, with every default filled in."""
    options = _completed(LoadOptions, given)
    kv_type = options["kv_type"]
    if options["flash_attention"] is False and kv_type.startswith("q"):
        raise OptionError(f"kv_type {kv_type} needs flash attention. Change one of them.")
    return options


def refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."
            raise OptionError(f"There is no option {name}. {hint}")


def _completed(kind: type[_Kind], given: Mapping[str, Any]) -> _Kind:
    options = declared(cast(type, kind))
    refuse_unknown(given, list(options))
    for name, value in given.items():
        option = options[name]
        if not ((value is None and option.default is None) or option.values.allows(value)):
            raise OptionError(f"{name} must be {option.values.wanted}, not {value!r:.60}.")
    return cast(_Kind, {name: given.get(name, option.default) for name, option in options.items()})
