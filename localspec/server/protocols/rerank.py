"""Reranking, in the shapes of llama-server, Jina, Cohere and Text Embeddings Inference."""

import logging
import uuid

from pydantic import AliasChoices, Field
from starlette.responses import Response

from localspec.api.embeddings import Scores
from localspec.api.model import Model
from localspec.errors import ContextError
from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Body, Items, Json, RequestObject
from localspec.server.embedding import MAX_INPUTS
from localspec.server.names import ModelNames, ServedModel
from localspec.server.pool import KeepAlive
from localspec.server.request_context import RequestContext, json_response
from localspec.server.threads import in_thread

log = logging.getLogger(__name__)


class _RankedText(RequestObject):
    neutral = RequestObject.neutral | {"image": (), "video": ()}
    text: str


class _RerankBody(Body):
    """With `texts` in place of `documents`, the request is of Text Embeddings Inference."""

    neutral = Body.neutral | {
        "instruction": ("",),
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
        "raw_scores": (False,),
        "relevant_spans": (),
        "return_embeddings": (False,),
        "truncate_prompt_tokens": (),
        "truncation_direction": ("right", "Right"),
    }
    query: str | _RankedText
    documents: Items[str | _RankedText] | None = None
    texts: Items[str | _RankedText] | None = None
    top_n: int = Field(default=0, ge=0)  # As in vLLM, 0 means all.
    return_documents: bool = Field(
        default=False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    truncate: bool | None = Field(
        default=None, validation_alias=AliasChoices("truncate", "truncation")
    )
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    keep_alive: KeepAlive = None


async def rerank(context: RequestContext) -> Response | Json:
    body = await context.read_body(_RerankBody)
    given = body.documents if body.texts is None else body.texts
    if given is None or len(given) > MAX_INPUTS:
        problem = f"`documents` must be a list of up to {MAX_INPUTS} texts."
        raise APIError(400, problem, "documents")
    documents = [{"text": each} if isinstance(each, str) else each.model_dump() for each in given]
    query = body.query if isinstance(body.query, str) else body.query.text
    if body.truncate is None:
        # Cohere's second version is defined to cut long documents.
        body.truncate = bool(body.max_tokens_per_doc) or context.request.url.path == "/v2/rerank"

    def work(model: Model, served: ServedModel) -> tuple[str, dict[int, Scores]]:
        try:
            model.rerank(query, [])
        except ContextError as error:
            raise APIError(400, str(error), "query", OVERFLOW) from None
        scores = {}
        # The longest come first, so that one which does not fit is refused at once.
        for index in sorted(range(len(documents)), key=lambda at: -len(documents[at]["text"])):
            if context.abandoned:
                break
            scores[index] = _score(model, body, query, documents[index]["text"], index)
        return served.name, scores

    name = await in_thread(_reranker_name, context.pool.names, body.model)
    name, scores = await context.call(name, work, body.keep_alive)
    best = sorted(scores, key=lambda at: (-scores[at][0], at))[: body.top_n or None]
    if body.texts is not None:
        return json_response(
            [
                {"index": at, "score": scores[at][0]}
                | ({"text": documents[at]["text"]} if body.return_documents else {})
                for at in best
            ]
        )
    results = [
        {"index": at, "relevance_score": scores[at][0]}
        | ({"document": documents[at]} if body.return_documents else {})
        for at in best
    ]
    tokens = sum(each.token_counts[0] for each in scores.values())
    return {
        "id": uuid.uuid4().hex,
        "object": "list",
        "model": name,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }


def _reranker_name(names: ModelNames, asked: str) -> str:
    """Refuses another kind of model before it is loaded. llama-server's clients name no model."""
    served = names.find(asked) if asked or names.only else None
    if served and served.file.info.ranks:
        return served.name
    rerankers = [each.name for each in names.listed() if each.file.info.ranks]
    if not served and len(rerankers) == 1:
        return rerankers[0]
    if names.only:
        advice = "Start `localspec serve` with a reranker, or with no model"
    elif rerankers:
        advice = f"Set `model` to {' or '.join(rerankers)}"
    else:
        advice = "Install one, as with `localspec pull cross-encoder/ms-marco-MiniLM-L6-v2:f16`"
    problem = f"{served.name} is not a reranker" if served else "The request names no reranker"
    raise APIError(400, f"{problem}. {advice}.", "model")


def _score(model: Model, body: _RerankBody, query: str, text: str, index: int) -> Scores:
    if (most := body.max_tokens_per_doc) and len(tokens := model.tokenize(text)) > most:
        text = model.detokenize(tokens[:most])
    try:
        return model.rerank(query, [text])
    except ContextError:
        if not body.truncate:
            raise APIError(
                400,
                f"This model's maximum context length is {model.context} tokens. However, the "
                f"query and the document at index {index} are longer. Split the document, or send "
                "`truncate: true` to rank its start.",
                "documents",
                OVERFLOW,
            ) from None
    log.info(f"A document was cut to fit the context of {model.context} tokens.")
    return model.rerank(query, [text], truncate=True)
