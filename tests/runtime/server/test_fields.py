"""Each field of the official clients' requests works, is refused by name, or cannot matter.

The fields are found in the clients' own types, so a new one fails here until it has its place.
"""

import asyncio
import base64
import fnmatch
import json
import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Literal, Required, TypedDict

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from ollama import _types as ollama
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from localspec.api.embeddings import Embeddings
from localspec.server.api_error import APIError
from localspec.server.app import ROUTES
from localspec.server.response_store import ResponseStore
from localspec.settings.values import Preset
from localspec.text.input.messages import messages_of
from tests.support import vision
from tests.support.request_types import TAGS, Sampler

# The ends of paths, in which * is any text.
CANNOT_MATTER = {
    "accounts, billing and storage at the vendor": """
        user safety_identifier metadata service_tier store storage_routing access_programs
        billing_policy inference_geo speed user_profile_id workspace_id diagnostics betas
        server_timeout_minutes background_options stream_options.include_obfuscation
        /responses.stream_options
    """,
    "hints for a cache, where we keep every prompt": """
        cache_control prompt_cache_breakpoint prompt_cache_key prompt_cache_retention
        /chat/completions.prompt_cache_options prompt_cache_options.mode prompt_cache_options.ttl
        prompt_cache_options.comparison_response_id
    """,
    "for refusals and tools of the vendor's, which never come": """
        fallbacks fallback_credit_token max_tool_calls [[]web_search].* [[]tool_search].*
        [[]tool_search_tool_*].*
    """,
    "labels of earlier items, for which a template has no place": """
        input.*id input.*status input.*phase input.*annotations input.*logprobs
        [[]function_call_output].name [[]function_call_output].namespace [[]text].citations
        json_schema.name format.[[]json_schema].name
    """,
    "sealed by the vendor": """
        encrypted_content [[]redacted_thinking].data [[]thinking].signature block_binding
    """,
    "a projector reads an image in one way, whose bytes tell its format": """
        detail /responses.image source.*media_type
    """,
    "always so: schemas are enforced, arguments stream, and reasoning is given whole": """
        json_schema.strict format.[[]json_schema].strict eager_input_streaming reasoning.summary
        reasoning.generate_summary
    """,
    "the tool is offered at once": "/responses.*defer_loading definition.*defer_loading",
    "a note stands for what a tool gave, if it cannot be read": """
        output.[[]input_audio].* [[]tool_result].*source.[[]url].url
        [[]tool_result].*source.[[]file].file_id
    """,
    "a tool's result is taken, although it will not be cited": "[[]tool_result].*citations*",
    "only what is inline is read": "file.file_id [[]input_file].file_id [[]input_file].file_url",
    "how Ollama would load the model": """
        numa num_batch num_gpu main_gpu low_vram f16_kv logits_all vocab_only use_mmap use_mlock
        embedding_only num_thread
    """,
    "only beside what we lack, a shifting context and Mirostat": """
        num_keep mirostat_tau mirostat_eta
    """,
    "an embedding is not sampled": "/embed*.options",
}
# These do not show in a short request to the model. Each has a test beside this file.
TESTED_APART = """
    stream include_usage thinking.*display encoding_format /embed.truncate [[]document].title
"""

CHAT = chat_create_params.CompletionCreateParamsNonStreaming
REQUESTS = [
    ("/v1/chat/completions", CHAT),
    ("/v1/completions", completion_create_params.CompletionCreateParamsNonStreaming),
    ("/v1/responses", response_create_params.ResponseCreateParamsNonStreaming),
    ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    ("/v1/messages", message_create_params.MessageCreateParamsNonStreaming),
    ("/v1/messages", beta_create_params.MessageCreateParamsNonStreaming),
    ("/v1/messages", message_count_tokens_params.MessageCountTokensParams),
    ("/v1/messages", beta_count_tokens_params.MessageCountTokensParams),
    ("/api/chat", ollama.ChatRequest),
    ("/api/generate", ollama.GenerateRequest),
    ("/api/embed", ollama.EmbedRequest),
    ("/api/embeddings", ollama.EmbeddingsRequest),
]
PICTURE = "data:image/png;base64,"
PICTURES = [base64.b64encode(vision.picture(seed, (1, 1))).decode() for seed in (1, 2)]
GIVEN = {
    "model": ["alpha", "beta"],
    "data": PICTURES,
    "file_data": ["SGku", "Tm8u"],
    "url": [PICTURE + data for data in PICTURES],
    "images": [["AAAA"]],
    "keep_alive": ["1m", 5],
    "logit_bias": [{"7": 1}],
    "parameters": [{"title": "alpha"}, {"title": "beta"}],
}
OWN_SAMPLES = {
    "/v1/responses": {"image_url": GIVEN["url"]},
    "/api/chat": {
        "role": ["assistant", "user"],
        "type": ["function", "retrieval"],
        "options": [{"seed": 1}],
    },
    "/api/generate": {"options": [{"seed": 1}]},
}
# Optional in the types, though an object means nothing without them.
NEEDED = {
    "/v1/chat/completions": ["file_data"],
    "/v1/responses": ["image_url", "file_data"],
    "/v1/messages": ["content"],
    "/api/chat": ["function", "name"],
}
THOUGHT = {"type": "thinking", "thinking": "Hmm"}
USER = {"role": "user", "content": "hi"}


def in_context(route, body):
    """Adds what other fields act on: earlier turns with reasoning, a later turn, and tools."""
    if route == "/v1/chat/completions":
        tools = [{"function": {"name": name}} for name in ("alpha", "beta")]
        return {"tools": tools} | body
    if route == "/v1/responses":
        tools = [{"type": "function", "name": name} for name in ("alpha", "beta")]
        earlier = [USER, {"type": "reasoning", "content": "Hmm"}, USER]
        return {"tools": tools, "input": earlier} | body
    if route == "/v1/messages":
        turns = [USER, {"role": "assistant", "content": [THOUGHT]}] * 4
        tools = [{"name": "alpha"}, {"name": "beta", "defer_loading": True}]
        body = body | {"messages": [*turns, *body["messages"], USER]}
        return {"thinking": {"type": "adaptive"}, "tools": tools} | body
    if route == "/api/chat":
        calls = [{"function": {"name": name}} for name in ("beta", "alpha")]
        called, result = {"role": "assistant", "tool_calls": calls}, {"role": "tool"}
        given = body.get("messages") or []
        return body | {"messages": [USER, *given, called, *(each | result for each in given)]}
    return {"prompt": "hi"} | body


class Recorder:
    """Stands in for the request's context and the model, and keeps all that reaches them."""

    capabilities, context, abandoned = frozenset({"images"}), 8, False
    tokenize = staticmethod(lambda text: [0])

    def __init__(self, body):
        self.data, self.seen = json.dumps(body).encode(), []
        self.state = SimpleNamespace(responses=ResponseStore(), parsing=asyncio.Lock())
        self.request = SimpleNamespace(headers={})

    async def read_body(self, kind):
        return kind.parse(self.data)

    async def generate(self, request, formatter):
        list(request.with_files_read(self, bool).start(self, Preset(), None))
        self.seen.append(
            replace(request, prompts=request.prompts and [None], options={}, instructions="")
        )

    async def call(self, name, work, keep_alive=None):
        self.seen += [name, keep_alive, work(self, SimpleNamespace(name=name))]
        return self.seen[-1]

    def chat(self, messages, **options):
        self.seen += [messages_of(messages, None), options]

    def complete(self, prompt, **options):
        self.seen += [prompt, options]

    def embed(self, texts, truncate=False):
        self.seen.append(texts)
        vectors = Embeddings([0.5] * 4 for _ in texts)
        vectors.token_counts = [1]
        return vectors


def outcome(route, body, loop):
    """What reaches the model, or the refusal."""
    recorder = Recorder(in_context(route, body))
    try:
        loop.run(ROUTES[f"POST {route}"](recorder))
    except APIError as refusal:
        return refusal
    return repr(recorder.seen)


def is_listed(route, path, patterns):
    name = ".".join((route, *path))
    return any(fnmatch.fnmatchcase(name, f"*{'.' * (p[0] != '/')}{p}") for p in patterns.split())


def names(refusal, path):
    """Whether it names that field, or for a member of a union its tag or where that stands."""
    last = path[-1].strip("[]")
    if last != path[-1] and (refusal.param or "").rpartition(".")[2] in (*TAGS, path[-2]):
        return True
    whole = any(f"support `{step}`." in str(refusal) for step in path)
    return whole or re.search(rf"\b{re.escape(last)}\b", str(refusal))


def unaccounted(route, kind):
    """The paths that change nothing, are not refused by name, and are not listed above."""
    listed = " ".join([*CANNOT_MATTER.values(), TESTED_APART])
    sampler = Sampler(GIVEN | OWN_SAMPLES.get(route, {}), NEEDED.get(route, ()))
    settled, good, idle = set(), [], []
    with asyncio.Runner() as loop:
        for variation in sampler.variations(kind, settled.__contains__):
            path = variation.path
            outcomes = [outcome(route, body, loop) for body in variation.bodies]
            served = {each for each in outcomes if isinstance(each, str)}
            named = [e for e in outcomes if isinstance(e, APIError) and names(e, path)]
            if path[-1].startswith("["):
                settled |= set() if served else {path}
                idle += [] if served or named else [path]
                continue
            unsupported = any(f"support `{path[-1]}`." in str(refusal) for refusal in named)
            if unsupported or (served and is_listed(route, path, listed)):
                settled.add(path)
            (good if named or len(served) > 1 or path in settled else idle).append(path)
    # An object that is given empty changes nothing. Its fields show that it is read.
    return [".".join(path) for path in idle if not any(p[: len(path)] == path for p in good)]


@pytest.mark.parametrize(
    ("route", "kind"), REQUESTS, ids=lambda each: getattr(each, "__name__", each)
)
def test_every_field_works_is_refused_or_cannot_matter(route, kind):
    assert unaccounted(route, kind) == []


def test_a_new_field_is_found():
    class Message(TypedDict, total=False):
        role: Required[Literal["user"]]
        content: Required[str]
        mood: str

    class Request(TypedDict, total=False):
        messages: Required[list[Message]]
        tone: Literal["dry"]

    assert unaccounted("/v1/chat/completions", Request) == ["messages.[user].mood", "tone"]
