"""The options of a request and of a load, checked where they are given."""

import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from localspec.errors import OptionError

MAX_CHAIN = 32
KV_TYPES = ("f16", "f32", "bf16", "q8_0", "q4_0")

Speculation = Literal["auto", "off", "lookup"] | int


class RequestOptions(TypedDict, total=False):
    """The keywords of `chat`, `complete` and `send`; `docs/api.md` describes them."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | type | None
    grammar: str | None
    prediction: str | None
    speculation: Speculation
    verify: Literal["match", "rejection"]


@dataclass(frozen=True)
class Options:
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    json_schema: Mapping[str, Any] | type | None = None
    grammar: str | None = None
    prediction: str | None = None
    speculation: Speculation = "auto"
    verify: Literal["match", "rejection"] = "match"

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        refuse_unknown(given, [field.name for field in dataclasses.fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        _number("temperature", self.temperature, 0, 100)
        _whole("top_k", self.top_k, 0, 2**31 - 1)
        _number("top_p", self.top_p, 0, 1)
        _number("min_p", self.min_p, 0, 1)
        _number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        _number("presence_penalty", self.presence_penalty, -100, 100)
        _number("frequency_penalty", self.frequency_penalty, -100, 100)
        _whole("seed", self.seed, -(2**63), 2**64 - 1, None)
        _whole("max_tokens", self.max_tokens, 1, math.inf, None)
        _whole("speculation", self.speculation, 0, MAX_CHAIN, "auto", "off", "lookup")
        _require("verify", self.verify, self.verify in ("match", "rejection"), "match or rejection")
        texts = isinstance(self.stop, Sequence | None) and all(
            isinstance(stop, str) and stop for stop in self.stops
        )
        _require("stop", self.stop, texts, "a string or a list of strings, none of them empty")
        for name, value in (("grammar", self.grammar), ("prediction", self.prediction)):
            _require(name, value, isinstance(value, str | None), "a string")
        schema = self.json_schema
        usable = isinstance(schema, Mapping | None) or hasattr(schema, "model_json_schema")
        _require("json_schema", schema, usable, "a dict or a Pydantic model")
        if schema is not None and self.grammar is not None:
            raise OptionError("Give either json_schema or grammar, not both.")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def penalised(self) -> bool:
        return (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class LoadOptions:
    context: int | None = None
    gpu_layers: int | Literal["auto", "all"] = "auto"
    draft_gpu_layers: int | Literal["auto", "all"] = "auto"
    threads: int | None = None
    kv_type: str = "f16"
    flash_attention: bool | None = None
    rpc: Sequence[str] = ()
    kernels: Literal["auto", "off"] = "auto"

    def __post_init__(self) -> None:
        _whole("context", self.context, 2, 2**24, None)
        _whole("gpu_layers", self.gpu_layers, -1, 2**31 - 1, "auto", "all")
        _whole("draft_gpu_layers", self.draft_gpu_layers, -1, 2**31 - 1, "auto", "all")
        _whole("threads", self.threads, 1, 512, None)
        _require("kv_type", self.kv_type, self.kv_type in KV_TYPES, f"one of {', '.join(KV_TYPES)}")
        flash = self.flash_attention
        _require("flash_attention", flash, isinstance(flash, bool | None), "true or false")
        if flash is False and self.kv_type.startswith("q"):
            raise OptionError(f"kv_type {self.kv_type} needs flash attention. Change one of them.")
        _require("kernels", self.kernels, self.kernels in ("auto", "off"), "auto or off")
        listed = isinstance(self.rpc, list | tuple) and all(isinstance(e, str) for e in self.rpc)
        _require("rpc", self.rpc, listed, 'a list such as ["HOST:PORT"]')


def refuse_unknown(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."
            raise OptionError(f"There is no option {name}. {hint}")


def _number(name: str, value: object, low: float, high: float) -> None:
    fits = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
    _require(name, value, fits, f"a number from {low} to {high}")


def _whole(name: str, value: object, low: int, high: float, *others: str | None) -> None:
    fits = isinstance(value, int) and not isinstance(value, bool) and low <= value <= high
    words = "".join(f"{word}, " for word in others if word)
    bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    wanted = f"{words}{'or ' if words else ''}a whole number {bounds}"
    _require(name, value, fits or value in others, wanted)


def _require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise OptionError(f"{name} must be {wanted}, not {value!r:.60}.")
