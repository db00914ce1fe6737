"""The sampling fields that all protocols share, and their translation to the API's options."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, Field

from localspec.options import RequestOptions, declared
from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json, RequestObject, unsupported

# An allow-list, since other options name files on this machine.
OPTIONS = frozenset(
    {name for name, option in declared(RequestOptions).items() if option.in_chat}
    | {"stop", "grammar", "json_schema", "think", "thinking_budget", "truncate"}
    | {"ignore_eos", "skip_special_tokens"}
)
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


class TemplateVariables(RequestObject):
    """The chat template's variables. The two that are declared mean `think`."""

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    def ignored(self) -> Iterator[str]:
        return iter(())


class SamplingFields(RequestObject):
    """Our options, under the API's names and other servers'. Those that we lack are refused."""

    passed_on = OPTIONS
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

    def request_options(self, **translated: object) -> Json:
        """The API's options. Those of `translated` win, unless they are None."""
        limit, variables = self.n_predict, self.chat_template_kwargs
        shared = {
            # -2 means until the context is full.
            "max_tokens": self.max_completion_tokens if limit is None else max(limit, -1),
            "repeat_penalty": self.repetition_penalty,
            "thinking_budget": self.reasoning_budget_tokens,
            "logit_bias": _logit_bias(self.logit_bias),
            "cache_salt": self.cache_salt,
            "chat_template_kwargs": variables.model_extra or None,
            "think": think_option(variables.reasoning_effort)
            if variables.reasoning_effort
            else None,
        }
        given = {k: v for k, v in (self.model_extra or {}).items() if k in self.passed_on}
        for source in shared, translated:
            given |= {name: value for name, value in source.items() if value is not None}
        if variables.enable_thinking is False or (
            variables.enable_thinking and "think" not in given
        ):
            given["think"] = variables.enable_thinking
        if self.samplers is not None:
            given |= _only_samplers(self.samplers)
        if isinstance(given.get("stop"), list):
            given["stop"] = [text for text in given["stop"] if text != ""]
        return given | {name: None for name in ("stop", "grammar") if given.get(name) == ""}


class GenerateBody(Body, SamplingFields):
    """The body of a route that generates. A route serves a neutral field by declaring it."""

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


def _only_samplers(samplers: list[str]) -> Json:
    """The options that turn all other samplers off. `infill` gets its nearest `min_p`."""
    named = ["typ_p" if name == "typical_p" else name for name in samplers if name != "infill"]
    if named != [name for name in _SAMPLERS if name in named]:
        raise unsupported("samplers", f" but from {', '.join(_SAMPLERS)}, in that order")
    off = {k: v for name, own in _SAMPLERS.items() if name not in named for k, v in own.items()}
    return off | ({"min_p": _INFILL_THRESHOLD} if "infill" in samplers else {})


def think_option(effort: str | None) -> bool | str | None:
    return False if effort == "none" else effort


def _logit_bias(given: Json | list[list[Any]]) -> dict[int, object] | None:
    """llama.cpp's clients give pairs, and ban a token with false."""
    pairs = list(given.items()) if isinstance(given, dict) else given
    if not all(len(pair) == 2 and re.fullmatch("[0-9]{1,9}", str(pair[0])) for pair in pairs):
        raise APIError(400, "`logit_bias` must map token ids to numbers.", "logit_bias")
    return {int(token): -100 if bias is False else bias for token, bias in pairs} or None
