"""Ollama's routes about models, and its embeddings. None of them changes the library."""

import hashlib
import math
import time
from datetime import UTC, datetime

from pydantic import Field

from localspec.api.model_details import details_of
from localspec.server.bodies import Body, Items, Json
from localspec.server.capabilities import capabilities_of
from localspec.server.embedding import EmbeddingBody, embed_texts
from localspec.server.names import ServedModel, identity_of
from localspec.server.pool import PoolEntry
from localspec.server.request_context import RequestContext
from localspec.server.threads import in_thread
from localspec_registry.library import LocalModel
from localspec_registry.metadata import modelfile

# Clients compare it with the Ollama that first had a feature, so ours would not do.
_VERSION = "0.13.0"
_CAPABILITIES = {"tools": "tools", "infill": "insert", "thinking": "thinking", "images": "vision"}
# What Ollama gives as the end of a model that stays for ever.
_NEVER = datetime(2300, 1, 1, tzinfo=UTC)


class _ShowBody(Body):
    name: str = ""


class _EmbedBody(EmbeddingBody):
    input: str | Items[str] = Field(default_factory=list)
    dimensions: int | None = None


class _EmbedOneBody(EmbeddingBody):
    prompt: str


async def version(context: RequestContext) -> Json:
    return {"version": _VERSION, "server": "localspec"}


async def tags(context: RequestContext) -> Json:
    names = await in_thread(context.pool.names.listed)
    return {
        "models": [
            _summary(n.name, n.file) | {"modified_at": n.modified.isoformat()} for n in names
        ]
    }


async def ps(context: RequestContext) -> Json:
    return {"models": [_running(entry) for entry in context.pool.entries]}


async def show(context: RequestContext) -> Json:
    """This loads nothing, as clients ask about every model in turn."""
    body = await context.read_body(_ShowBody)
    served = await context.pool.find(body.model or body.name)
    context_size = await context.pool.context_of(served)
    if entry := context.pool.entry_for(served):
        return _model_info(served, capabilities_of(served.file, entry.model), context_size)
    return _model_info(served, await in_thread(capabilities_of, served.file, None), context_size)


async def embed(context: RequestContext) -> Json:
    body, began = await context.read_body(_EmbedBody), time.time()
    texts = [body.input] if isinstance(body.input, str) else body.input
    name, vectors, tokens = await embed_texts(context, body, texts, body.dimensions)
    figures = {"total_duration": int((time.time() - began) * 1e9), "prompt_eval_count": tokens}
    return {"model": name, "embeddings": vectors, **figures}


async def embed_one(context: RequestContext) -> Json:
    body = await context.read_body(_EmbedOneBody)
    _, [vector], _ = await embed_texts(context, body, [body.prompt], None)
    return {"embedding": vector}


def _summary(name: str, file: LocalModel) -> Json:
    """The digest tells files apart, and is not that of the weights, which would take minutes."""
    digest = hashlib.sha256(ascii(identity_of(file)).encode()).hexdigest()
    entry = {"name": name, "model": name, "size": file.info.size, "digest": digest}
    return entry | {"details": _details(file)}


def _details(file: LocalModel) -> Json:
    family, count = file.info.architecture, file.info.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": modelfile.quant(file.path.name).upper(),
    }


def _running(entry: PoolEntry) -> Json:
    model, details = entry.model, details_of(entry.model)
    stays = entry.stays_seconds == math.inf
    since = time.time() if entry.users else entry.used
    expiry = _NEVER if stays else datetime.fromtimestamp(since + entry.keep_alive, UTC)
    return _summary(model.name, details.file) | {
        "size": details.host + details.on_gpus,
        "size_vram": details.on_gpus,
        "context_length": model.context,
        "expires_at": expiry.isoformat(),
        "keep_alive": None if stays else entry.keep_alive,
        "device": model.device,
        "drafts": model.drafts,
        "requests": entry.users,
    }


def _model_info(served: ServedModel, capabilities: frozenset[str], context_size: int) -> Json:
    info = served.file.info
    own = [theirs for ours, theirs in _CAPABILITIES.items() if ours in capabilities]
    return {
        # Clients only search it, for the names of what Ollama's own templates can take.
        "template": "{{ .Prompt }}{{ .Suffix }}" if "infill" in capabilities else "{{ .Prompt }}",
        "system": served.preset.system,
        "modelfile": "",
        "parameters": f"num_ctx {context_size}",
        "details": _details(served.file),
        "model_info": {
            "general.architecture": info.architecture,
            "general.basename": served.name,
            "general.parameter_count": info.parameters,
            f"{info.architecture}.context_length": context_size,
        },
        "capabilities": ["rerank" if info.ranks else "embedding"]
        if info.unfit
        else ["completion", *own],
        "modified_at": served.modified.isoformat(),
    }
