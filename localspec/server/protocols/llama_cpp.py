"""llama.cpp's own routes, which editors use to fill in the middle of a file."""

import contextlib
import functools
import operator
import re
from collections.abc import Iterator, Sequence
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
from localspec.server.generate_request import GenerateBody, GenerateRequest, RawPrompt
from localspec.server.names import ServedModel
from localspec.server.protocols import openai
from localspec.server.request_context import RequestContext


class _LlamaBody(GenerateBody):
    n_probs: int = Field(default=0, ge=0, le=20)
    logprobs: int | Literal[False] = False
    n_indent: int = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Items[str] = Field(default_factory=list)

    def ask(self, prompt: RawPrompt, **defaults: object) -> GenerateRequest:
        options = self.sampling(logprobs=self.n_probs or self.logprobs or None)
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


async def complete(exchange: RequestContext) -> Response:
    body = await exchange.body(_LlamaCompletionBody)
    return await exchange.answer(body.ask(RawPrompt(body.prompt)), _LlamaFormatter(body))


async def infill(exchange: RequestContext) -> Response:
    body = await exchange.body(_InfillBody)
    files: dict[str, list[str]] = {}
    for extra in body.input_extra:
        files.setdefault(extra.filename, []).append(extra.text)
    others = {name: "\n".join(chunks) for name, chunks in files.items()}
    prompt = RawPrompt(body.input_prefix + body.prompt, body.input_suffix, others)
    # An editor sends all that might help, and this route is defined to use what fits of it.
    return await exchange.answer(body.ask(prompt, truncate=True), _LlamaFormatter(body))


async def tokenize(exchange: RequestContext) -> Json:
    body = await exchange.body(_TokenizeBody)

    def work(model: Model, named: ServedModel) -> Json:
        tokenizer = details_of(model).tokenizer
        tokens = model.tokenize(body.content, special=body.parse_special)
        if body.add_special and tokenizer.wants_bos:
            tokens = [tokenizer.bos, *tokens]
        if body.with_pieces:
            return {"tokens": [{"id": t, "piece": _piece(tokenizer.piece(t))} for t in tokens]}
        return {"tokens": tokens}

    return await exchange.call(body.model, work)


async def detokenize(exchange: RequestContext) -> Json:
    body = await exchange.body(_DetokenizeBody)
    return {"content": await exchange.call(body.model, lambda m, _: m.detokenize(body.tokens))}


async def props(exchange: RequestContext) -> Json:
    def work(model: Model, named: ServedModel) -> Json:
        able = capabilities_of(named.file, model)
        return {
            "model_alias": named.name,
            "model_path": named.file.path.name,
            "default_generation_settings": {"n_ctx": model.context},
            "total_slots": exchange.pool.parallel,
            "modalities": {"vision": "images" in able, "audio": False},
            "chat_template": details_of(model).chat_template,
            # A template without tools gets our generic format.
            "chat_template_caps": dict.fromkeys(
                ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls"),
                "tools" in able,
            ),
        }

    return await exchange.call(exchange.request.query_params.get("model", ""), work)


def error_body(refusal: APIError) -> Json:
    kind = openai.error_body(refusal)["error"]["type"]
    details = {"code": refusal.status, "message": str(refusal), "type": kind}
    if refusal.code == OVERFLOW:
        sizes = {"n_prompt_tokens": refusal.tokens, "n_ctx": refusal.context}
        details |= sizes | {"type": "exceed_context_size_error"}
        details["message"] = f"The request exceeds the available context size. {refusal}"
    return {"error": details}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class _LlamaFormatter(ResponseFormatter):
    """Also ends the text at a line that is indented too little, or that starts too late."""

    def __init__(self, body: _LlamaBody) -> None:
        super().__init__(body.model)
        self._body, self._held = body, ""

    def follow(self, answer: ChoiceState, events: Sequence[Event], stream: bool) -> Iterator[Json]:
        text = self._held + "".join(event.text for event in events if isinstance(event, Text))
        rest = [event for event in events if not isinstance(event, Text)]
        if (end := self._end(text, answer)) is not None:
            answer.reply.cancel()
            rest = [event for event in rest if not isinstance(event, Finish)]
            rest.append(Finish("length", answer.reply.stats))
        elif self._body.n_indent and not any(isinstance(event, Finish) for event in events):
            # A line's indentation is known only at its first character.
            end = (blank := re.search(r"\n[ \t]*\Z", text)) and blank.start()
        self._held = "" if end is None else text[end:]
        return super().follow(answer, [Text(text[:end]), *rest], stream)

    def whole(self) -> Json:
        [answer] = self.answers
        return self._last(answer, answer.said("text"))

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        return [self._frame(answer, piece)]

    def ended(self, answer: ChoiceState) -> Frames:
        return [self._last(answer, "")]

    def failed(self, refusal: APIError) -> Frames:
        return [error_body(refusal)]

    def _end(self, text: str, answer: ChoiceState) -> int | None:
        body = self._body
        late = 0 < body.t_max_predict_ms < 1000 * answer.reply.stats.decode_seconds
        for line in re.finditer(r"\n([ \t]*)([^\r\n])?", text):
            if late or (line[2] and len(line[1]) < body.n_indent):
                return line.start() + 1
        return None

    def _frame(self, answer: ChoiceState, text: str) -> Json:
        entries = answer.unsent_logprobs()
        frame = {"index": 0, "content": text, "stop": False}
        return frame | ({"completion_probabilities": entries} if entries else {})

    def _last(self, answer: ChoiceState, text: str) -> Json:
        """`response_fields` chooses fields by paths such as `timings/prompt_n`."""
        tokens = answer.reply.tokens[: answer.stats.tokens] if self._body.return_tokens else []
        frame: Json = self._frame(answer, text) | self._ending(answer) | {"tokens": tokens}
        chosen = {}
        for path in self._body.response_fields:
            with contextlib.suppress(LookupError, TypeError):
                chosen[path] = functools.reduce(operator.getitem, path.split("/"), frame)
        return chosen if self._body.response_fields else frame

    def _ending(self, answer: ChoiceState) -> Json:
        stats, ending = answer.stats, "word" if answer.stop else "eos"
        return {
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if answer.reason == "length" else ending,
            "stopping_word": answer.stop or "",
            "truncated": any("was dropped" in notice for notice in answer.reply.notices),
            "tokens_predicted": stats.tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "timings": timings(stats),
        }
