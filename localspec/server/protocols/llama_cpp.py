"""llama.cpp's own routes, which editors use to fill in the middle of a file."""

import contextlib
import functools
import operator
import re
from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from localspec.api.model import Model
from localspec.api.model_details import details_of
from localspec.events import Event, Finish, Text
from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Body, Items, Json, RequestObject
from localspec.server.capabilities import capabilities_of
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter, timings
from localspec.server.generate_request import GenerateRequest, RawPrompt
from localspec.server.names import ServedModel
from localspec.server.protocols import openai
from localspec.server.protocols.fields import GenerateBody
from localspec.server.request_context import RequestContext


class _LlamaBody(GenerateBody):
    n_probs: int = Field(default=0, ge=0, le=20)
    logprobs: int | Literal[False] = False
    n_indent: int = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Items[str] = Field(default_factory=list)

    def to_request(self, prompt: RawPrompt, **defaults: object) -> GenerateRequest:
        options = self.request_options(logprobs=self.n_probs or self.logprobs or None)
        return GenerateRequest(self.model, [prompt], options, self.stream, defaults=defaults)


class _LlamaCompletionBody(_LlamaBody):
    prompt: str | Items[int]


class _InfillFile(RequestObject):
    text: str
    filename: str = "tmp"


class _InfillBody(_LlamaBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_InfillFile] = Field(default_factory=list)
    prompt: str = ""


class _TokenizeBody(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(Body):
    tokens: Items[int] = Field(default_factory=list)


async def complete(context: RequestContext) -> Response:
    body = await context.read_body(_LlamaCompletionBody)
    return await context.generate(body.to_request(RawPrompt(body.prompt)), _LlamaFormatter(body))


async def infill(context: RequestContext) -> Response:
    body = await context.read_body(_InfillBody)
    files: dict[str, list[str]] = {}
    for extra in body.input_extra:
        files.setdefault(extra.filename, []).append(extra.text)
    others = {name: "\n".join(chunks) for name, chunks in files.items()}
    prompt = RawPrompt(body.input_prefix + body.prompt, body.input_suffix, others)
    # An editor sends all that might help, and this route is defined to use what fits of it.
    return await context.generate(body.to_request(prompt, truncate=True), _LlamaFormatter(body))


async def tokenize(context: RequestContext) -> Json:
    body = await context.read_body(_TokenizeBody)

    def work(model: Model, served: ServedModel) -> Json:
        tokenizer = details_of(model).tokenizer
        tokens = model.tokenize(body.content, special=body.parse_special)
        if body.add_special and tokenizer.wants_bos:
            tokens = [tokenizer.bos, *tokens]
        if body.with_pieces:
            return {"tokens": [{"id": t, "piece": _piece(tokenizer.piece(t))} for t in tokens]}
        return {"tokens": tokens}

    return await context.call(body.model, work)


async def detokenize(context: RequestContext) -> Json:
    body = await context.read_body(_DetokenizeBody)
    return {"content": await context.call(body.model, lambda m, _: m.detokenize(body.tokens))}


async def props(context: RequestContext) -> Json:
    def work(model: Model, served: ServedModel) -> Json:
        capabilities = capabilities_of(served.file, model)
        return {
            "model_alias": served.name,
            "model_path": served.file.path.name,
            "default_generation_settings": {"n_ctx": model.context},
            "total_slots": context.pool.parallel,
            "modalities": {"vision": "images" in capabilities, "audio": False},
            "chat_template": details_of(model).chat_template,
            # A template without tools gets our generic format.
            "chat_template_caps": dict.fromkeys(
                ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls"),
                "tools" in capabilities,
            ),
        }

    return await context.call(context.request.query_params.get("model", ""), work)


def error_body(error: APIError) -> Json:
    kind = openai.error_body(error)["error"]["type"]
    details = {"code": error.status, "message": str(error), "type": kind}
    if error.code == OVERFLOW:
        sizes = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
        details |= sizes | {"type": "exceed_context_size_error"}
        details["message"] = f"The request exceeds the available context size. {error}"
    return {"error": details}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class _LlamaFormatter(ResponseFormatter):
    """llama-server's formatter. It ends the text at a line indented too little, or too late."""

    error_body = error_body

    def __init__(self, body: _LlamaBody) -> None:
        super().__init__(body.model)
        self._body, self._held = body, ""

    def add_step(self, choice: ChoiceState, events: Sequence[Event]) -> None:
        text = self._held + "".join(event.text for event in events if isinstance(event, Text))
        rest = [event for event in events if not isinstance(event, Text)]
        if (end := self._cut_position(text, choice)) is not None:
            rest = [event for event in rest if not isinstance(event, Finish)]
            rest.append(Finish("length", choice.reply.stats))
        elif self._body.n_indent and not any(isinstance(event, Finish) for event in events):
            # A line's indentation is known only at its first character.
            blank = re.search(r"\n[ \t]*\Z", text)
            end = blank.start() if blank else None
        self._held = "" if end is None else text[end:]
        super().add_step(choice, [Text(text[:end]), *rest])

    def body(self) -> Json:
        [choice] = self.choices
        return self._last_frame(choice, choice.text_of("text"))

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        return [self._frame(choice, piece)]

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        return [self._last_frame(choice, "")]

    def _cut_position(self, text: str, choice: ChoiceState) -> int | None:
        body = self._body
        late = 0 < body.t_max_predict_ms < 1000 * choice.reply.stats.decode_seconds
        for line in re.finditer(r"\n([ \t]*)([^\r\n])?", text):
            if late or (line[2] and len(line[1]) < body.n_indent):
                return line.start() + 1
        return None

    def _frame(self, choice: ChoiceState, text: str) -> Json:
        entries = choice.unsent_logprobs()
        frame = {"index": 0, "content": text, "stop": False}
        return frame | ({"completion_probabilities": entries} if entries else {})

    def _last_frame(self, choice: ChoiceState, text: str) -> Json:
        """`response_fields` chooses fields by paths such as `timings/prompt_n`."""
        tokens = choice.reply.tokens[: choice.stats.tokens] if self._body.return_tokens else []
        frame: Json = self._frame(choice, text) | self._summary(choice) | {"tokens": tokens}
        chosen = {}
        for path in self._body.response_fields:
            with contextlib.suppress(LookupError, TypeError):
                chosen[path] = functools.reduce(operator.getitem, path.split("/"), frame)
        return chosen if self._body.response_fields else frame

    def _summary(self, choice: ChoiceState) -> Json:
        stats, ending = choice.stats, "word" if choice.stop else "eos"
        return {
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if choice.reason == "length" else ending,
            "stopping_word": choice.stop or "",
            "truncated": any("was dropped" in notice for notice in choice.reply.notices),
            "tokens_predicted": stats.tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "timings": timings(stats),
        }
