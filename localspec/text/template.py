"""Renders a model's chat template in a sandbox, since it is code from a downloaded file."""

import datetime
import json
import re
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from localspec.errors import TemplateError
from localspec.text.messages import Message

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


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str) -> None:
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
        except (jinja2.TemplateError, RecursionError) as error:
            raise _failure(error) from error

    def render(self, messages: list[Message]) -> str:
        """A template that refuses a system prompt gets it at the head of the first message."""
        try:
            listed = [message.as_dict() for message in messages]
            return self._template.render(messages=listed, add_generation_prompt=True)
        except Exception as error:
            if [message.role for message in messages[:2]] != ["system", "user"]:
                raise _failure(error) from error
        joined = f"{messages[0].content}\n\n{messages[1].content}"
        return self.render([Message("user", joined), *messages[2:]])


def _failure(error: Exception) -> TemplateError:
    return TemplateError(
        f"The model's chat template failed: {error!s:.300}. Check that the messages alternate "
        "between user and assistant, or try another copy of the model."
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
