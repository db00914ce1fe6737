"""OpenAI's list of models, which Anthropic's clients read too, and its embeddings."""

import base64
import struct
from typing import Literal

from pydantic import Field

from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json
from localspec.server.embedding import embed_texts
from localspec.server.names import ServedModel
from localspec.server.pool import KeepAlive
from localspec.server.request_context import RequestContext
from localspec.server.threads import in_thread


class _OpenAIEmbeddingBody(Body):
    neutral = Body.neutral | {"embd_normalize": (2,), "truncate_prompt_tokens": ()}
    input: str | Items[str] | Items[int] | Items[Items[int]] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    keep_alive: KeepAlive = None


async def list_models(exchange: RequestContext) -> Json:
    names = await in_thread(exchange.pool.names.listed)
    return {"object": "list", "data": [_card(named) for named in names], "has_more": False}


async def show_model(exchange: RequestContext) -> Json:
    names, name = exchange.pool.names, exchange.request.path_params["name"]
    named = await in_thread(names.find, name)
    if names.only and named.name != name:
        raise APIError(404, f"This server lists only {named.name}.", "model", "model_not_found")
    return _card(named)


async def embed(exchange: RequestContext) -> Json:
    body = await exchange.body(_OpenAIEmbeddingBody)
    given = [body.input] if isinstance(body.input, str) else body.input
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        # They are valid ids of any large vocabulary, and would give vectors of scrambled text.
        raise APIError(
            400,
            "`input` must be text, since OpenAI's token ids are not this model's. With "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            "input",
        )
    name, vectors, tokens = await embed_texts(
        exchange, body.model, texts, body.dimensions, body.truncate, body.keep_alive
    )
    encode = _base64 if body.encoding_format == "base64" else list
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": name, "data": data, "usage": usage}


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _card(named: ServedModel) -> Json:
    modified = named.modified
    card = {"id": named.name, "object": "model", "created": int(modified.timestamp())}
    for_anthropic = {
        "type": "model",
        "lifecycle": "active",
        "display_name": named.name,
        "created_at": modified.isoformat(),
    }
    return card | {"owned_by": "local"} | for_anthropic
