"""OpenAI's list of models, which Anthropic's clients read too, and its embeddings."""

import base64
import struct
from typing import Literal

from pydantic import Field

from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json
from localspec.server.embedding import EmbeddingBody, embed_texts
from localspec.server.names import ServedModel
from localspec.server.request_context import RequestContext
from localspec.server.threads import in_thread


class _OpenAIEmbeddingBody(EmbeddingBody):
    neutral = Body.neutral | {"embd_normalize": (2,), "truncate_prompt_tokens": ()}
    input: str | Items[str] | Items[int] | Items[Items[int]] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


async def list_models(context: RequestContext) -> Json:
    names = await in_thread(context.pool.names.listed)
    return {
        "object": "list",
        "data": [_model_object(served) for served in names],
        "has_more": False,
    }


async def show_model(context: RequestContext) -> Json:
    names, name = context.pool.names, context.request.path_params["name"]
    served = await in_thread(names.find, name)
    if names.only and served.name != name:
        raise APIError(404, f"This server lists only {served.name}.", "model", "model_not_found")
    return _model_object(served)


async def embed(context: RequestContext) -> Json:
    body = await context.read_body(_OpenAIEmbeddingBody)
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
    name, vectors, tokens = await embed_texts(context, body, texts, body.dimensions)
    encode = _base64 if body.encoding_format == "base64" else list
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": name, "data": data, "usage": usage}


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _model_object(served: ServedModel) -> Json:
    modified = served.modified
    for_openai = {"id": served.name, "object": "model", "created": int(modified.timestamp())}
    for_anthropic = {
        "type": "model",
        "lifecycle": "active",
        "display_name": served.name,
        "created_at": modified.isoformat(),
    }
    return for_openai | {"owned_by": "local"} | for_anthropic
