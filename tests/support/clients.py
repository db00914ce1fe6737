"""The official clients, which check every response against their own types."""

import anthropic
import openai

STRICT = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}


def openai_client(http, **settings):
    return openai.OpenAI(base_url=http.base_url.join("/v1"), http_client=http, **STRICT | settings)


def anthropic_client(http, **settings):
    return anthropic.Anthropic(base_url=http.base_url, http_client=http, **STRICT | settings)
