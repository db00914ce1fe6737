"""The embedding of texts, which the routes of OpenAI and Ollama share."""

import logging
import math
from collections.abc import Sequence

from localspec.api.embeddings import Embeddings
from localspec.api.model import Model
from localspec.errors import ContextError
from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Body
from localspec.server.names import ServedModel
from localspec.server.pool import KeepAlive
from localspec.server.request_context import RequestContext

log = logging.getLogger(__name__)
MAX_INPUTS = 2048
# A client that has left is noticed after so many texts.
_BATCH_SIZE = 32


class EmbeddingBody(Body):
    """The fields that every route for embeddings has."""

    truncate: bool = True
    keep_alive: KeepAlive = None


async def embed_texts(
    context: RequestContext, body: EmbeddingBody, texts: Sequence[str], dimensions: int | None
) -> tuple[str, list[list[float]], int]:
    """The model's name, a unit vector for each text, and the count of all their tokens."""
    if len(texts) > MAX_INPUTS:
        raise APIError(400, f"`input` may have {MAX_INPUTS} texts. Send fewer.", "input")

    def work(model: Model, served: ServedModel) -> tuple[str, list[list[float]], int]:
        vectors, tokens = [], 0
        for start in range(0, len(texts), _BATCH_SIZE):
            if context.abandoned:
                break
            batch = _embed(model, texts[start : start + _BATCH_SIZE], body.truncate)
            vectors += [_shortened(vector, dimensions) for vector in batch]
            tokens += sum(batch.token_counts)
        return served.name, vectors, tokens

    return await context.call(body.model, work, body.keep_alive)


def _embed(model: Model, texts: Sequence[str], truncate: bool) -> Embeddings:
    """All the texts are measured before any work is spent on one."""
    try:
        return model.embed(texts)
    except ContextError:
        if not truncate:
            raise APIError(
                400,
                f"This model's maximum context length is {model.context} tokens. However, a text "
                "in `input` is longer. Split it, or send `truncate: true` to embed its start.",
                "input",
                OVERFLOW,
            ) from None
    log.info(f"A text was cut to fit the context of {model.context} tokens.")
    return model.embed(texts, truncate=True)


def _shortened(vector: list[float], dimensions: int | None) -> list[float]:
    if dimensions is None:
        return vector
    if not 1 <= dimensions <= len(vector):
        raise APIError(400, f"`dimensions` must be from 1 to {len(vector)}.", "dimensions")
    length = math.hypot(*vector[:dimensions]) or 1.0
    return [value / length for value in vector[:dimensions]]
