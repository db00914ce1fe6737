"""A reply as OpenAI's JSON, whole or in chunks."""

import time
import uuid
from typing import Any

from localspec.api.reply import Reply
from localspec.events import Event, Finish, Reasoning, Stats, Text

Json = dict[str, Any]


class Shapes:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, reply: Reply) -> Json:
        message = {"role": "assistant", "content": reply.partial_text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        said: Json = {"message": message} if self._chat else {"text": reply.partial_text}
        body = self._body("chat.completion", said, reply.finish_reason)
        return body | {"usage": _usage(reply.stats)}

    def opening(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})] if self._chat else []

    def chunks(self, event: Event, with_usage: bool) -> list[Json]:
        match event:
            case Text(text):
                return [self._chunk({"content": text})]
            case Reasoning(text):
                return [self._chunk({"reasoning_content": text})]
            case Finish(reason, stats):
                last = self._chunk({}, reason)
                usage = last | {"choices": [], "usage": _usage(stats)}
                return [last, usage] if with_usage else [last]
        return []

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        said: Json = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        return self._body("chat.completion.chunk", said, reason)

    def _body(self, kind: str, said: Json, reason: str | None) -> Json:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": reason}
        kind = kind if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice]}


def _usage(stats: Stats) -> Json:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.tokens,
        "total_tokens": stats.prompt_tokens + stats.tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": stats.accepted,
            "rejected_prediction_tokens": stats.drafted - stats.accepted,
        },
    }
