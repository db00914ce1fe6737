import threading
import time

import pytest

from localspec.api import internal
from localspec.backend.context.llama_context import LlamaContext
from tests.support import tiny


@pytest.fixture
def says(tmp_path):
    return lambda *pieces, **options: tiny.scripted_model(tmp_path / "m.gguf", pieces, **options)


@pytest.fixture
def held(monkeypatch):
    """Lets a test hold the model's passes until the request is interrupted."""
    holding, feed = threading.Event(), LlamaContext._decode

    def decode(context, *arguments):
        while holding.is_set() and not context._interrupt.is_set():
            time.sleep(0.01)
        return feed(context, *arguments)

    monkeypatch.setattr(LlamaContext, "_decode", decode)
    return holding


@pytest.fixture
def asked(monkeypatch):
    """The messages and the options of each request that reaches a model."""
    requests, chat = [], internal.chat

    def noted(model, messages, label, **options):
        requests.append((messages, options))
        return chat(model, messages, label, **options)

    monkeypatch.setattr(internal, "chat", noted)
    return requests
