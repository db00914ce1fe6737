"""The tools check makes a model call a tool and follow a schema.

That takes the chat library and the child processes. The model is random, so only the grammars can
make its replies valid.
"""

import json

from localspec.doctor import models
from localspec.doctor.job import Job
from localspec.doctor.results import GGML_KERNELS, CheckFailed
from localspec.generated import weights
from localspec.generated.weights import ModelShape

_SHAPE = ModelShape("llama", 1, 256, 256, heads=2, kv_heads=1, vocabulary=512, tied=False)
_CITIES, _DAYS = ["Zürich", "Kraków"], [1, 2, 3]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": _CITIES}, "days": {"enum": _DAYS}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_TOOL = {"name": "forecast", "description": "Gives the weather.", "parameters": _SCHEMA}
# This template does not write calls in the generic format, so the chat library must detect its own.
_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_QUESTION, _MAX_TOKENS = "What will the weather be?", 400


def check(job: Job) -> str:
    models.start_llama_cpp(job)
    path = models.ensure_model(
        job, "chat", lambda path: weights.write(path, _SHAPE, template=_TEMPLATE)
    )
    with models.load(job, GGML_KERNELS, path, context=2048, threads=1) as model:
        job.step("calling a tool")
        reply = model.chat(
            _QUESTION,
            tools=[_TOOL],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=_MAX_TOKENS,
        )
        calls, spelled = reply.tool_calls, model.detokenize(reply.tokens)
        fits = [call.name for call in calls] == ["forecast"] and _fits_schema(calls[0].arguments)
        if not (fits and "<call>" in spelled):
            raise CheckFailed(f"The reply is no call in the template's form: {spelled!r:.300}")
        job.step("following a schema")
        reply = model.chat(_QUESTION, json_schema=_SCHEMA, temperature=0, max_tokens=_MAX_TOKENS)
        text = reply.text()
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not _fits_schema(value):
        raise CheckFailed(f"The reply does not fit its schema: {text!r:.300}")
    return "Both are valid."


def _fits_schema(value: object) -> bool:
    return value in [{"city": city, "days": days} for city in _CITIES for days in _DAYS]
