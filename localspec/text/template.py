"""The templates for models that have none, and a plain renderer for where the shim is absent."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from localspec.backend.chat.shim import Refused

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRANSCRIPT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRANSCRIPT_STOP = "\nUser:"
# These tags mark the assistant's text for training, and render as nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class PlainTemplate:
    """Renders in a sandbox, since a template is code from a downloaded file."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=_now, bos_token=bos, eos_token=eos
        )
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], source)
        try:
            self._template = environment.from_string(source)
        except (TemplateError, RecursionError) as error:
            raise Refused(error) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        think: bool | str = True,
        generate: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self._template.render(
                variables or {},
                messages=messages,
                enable_thinking=bool(think),
                add_generation_prompt=generate,
            )
        except Exception as error:
            raise Refused(error) from error


def _refuse(message: str) -> NoReturn:
    raise Refused(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
