"""Ollama's routes about models, and its embeddings. None of them changes the library."""

import hashlib
import math
import time
from datetime import UTC, datetime

from pydantic import Field

from localspec.api.model_details import details_of
from localspec.server.bodies import Body, Items, Json
from localspec.server.capabilities import capabilities_of
from localspec.server.embedding import embed_texts
from localspec.server.names import ServedModel, identity_of
from localspec.server.pool import KeepAlive, PoolEntry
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


class _EmbedBody(Body):
    input: str | Items[str] = Field(default_factory=list)
    truncate: bool = True
    dimensions: int | None = None
    keep_alive: KeepAlive = None


class _EmbedOneBody(Body):
    prompt: str
    truncate: bool = True
    keep_alive: KeepAlive = None


async def version(exchange: RequestContext) -> Json:
    return {"version": _VERSION, "server": "localspec"}


async def tags(exchange: RequestContext) -> Json:
    names = await in_thread(exchange.pool.names.listed)
    return {
        "models": [_entry(n.name, n.file) | {"modified_at": n.modified.isoformat()} for n in names]
    }


async def ps(exchange: RequestContext) -> Json:
    return {"models": [_running(loaded) for loaded in exchange.pool.loaded]}


async def show(exchange: RequestContext) -> Json:
    """Loads nothing, as clients ask about every model in turn."""
    body = await exchange.body(_ShowBody)
    named = await exchange.pool.find(body.model or body.name)
    context = await exchange.pool.context_of(named)
    if loaded := exchange.pool.present(named):
        return _shown(named, capabilities_of(named.file, loaded.model), context)
    return _shown(named, await in_thread(capabilities_of, named.file, None), context)


async def embed(exchange: RequestContext) -> Json:
    body, began = await exchange.body(_EmbedBody), time.time()
    texts = [body.input] if isinstance(body.input, str) else body.input
    name, vectors, tokens = await embed_texts(
        exchange, body.model, texts, body.dimensions, body.truncate, body.keep_alive
    )
    figures = {"total_duration": int((time.time() - began) * 1e9), "prompt_eval_count": tokens}
    return {"model": name, "embeddings": vectors, **figures}


async def embed_one(exchange: RequestContext) -> Json:
    body = await exchange.body(_EmbedOneBody)
    _, [vector], _ = await embed_texts(
        exchange, body.model, [body.prompt], None, body.truncate, body.keep_alive
    )
    return {"embedding": vector}


def _entry(name: str, file: LocalModel) -> Json:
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


def _running(loaded: PoolEntry) -> Json:
    model, details = loaded.model, details_of(loaded.model)
    stays = loaded.keep_alive == math.inf
    since = time.time() if loaded.users else loaded.used
    expiry = _NEVER if stays else datetime.fromtimestamp(since + loaded.keep_alive, UTC)
    return _entry(model.name, details.file) | {
        "size": details.host + details.on_gpus,
        "size_vram": details.on_gpus,
        "context_length": model.context,
        "expires_at": expiry.isoformat(),
        "keep_alive": None if stays else loaded.keep_alive,
        "device": model.device,
        "drafts": model.drafts,
        "requests": loaded.users,
    }


def _shown(named: ServedModel, able: frozenset[str], context: int) -> Json:
    facts = named.file.info
    own = [theirs for ours, theirs in _CAPABILITIES.items() if ours in able]
    return {
        # Clients only search it, for the names of what Ollama's own templates can take.
        "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("infill" in able),
        "system": named.preset.system,
        "modelfile": "",
        "parameters": f"num_ctx {context}",
        "details": _details(named.file),
        "model_info": {
            "general.architecture": facts.architecture,
            "general.basename": named.name,
            "general.parameter_count": facts.parameters,
            f"{facts.architecture}.context_length": context,
        },
        "capabilities": ["embedding"] if facts.unfit else ["completion", *own],
        "modified_at": named.modified.isoformat(),
    }
