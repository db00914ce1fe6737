import threading
import time

import pytest

from localspec.api import internal
from localspec.backend.context.llama_context import LlamaContext
from localspec_tui.chat.screens import conversation
from tests.support import tiny


@pytest.fixture(autouse=True)
def no_typing_pause(monkeypatch):
    """Otherwise the chat would read ahead between two steps of a test, on a slow machine only."""
    monkeypatch.setattr(conversation, "_PAUSE_SECONDS", 3600)


@pytest.fixture
def typing_pause(no_typing_pause, monkeypatch):
    """The chat reads ahead by itself after each change of the text."""
    monkeypatch.setattr(conversation, "_PAUSE_SECONDS", 0.05)


@pytest.fixture
def says(tmp_path):
    return lambda *pieces, **options: tiny.scripted_model(tmp_path / "m.gguf", pieces, **options)


@pytest.fixture
def unloadable(tmp_path):
    """Writes a file with a good header and none of its architecture's weights."""

    def write(architecture="llama"):
        path = tmp_path / "broken.gguf"
        tiny.write(path, architecture, {}, {"x": tiny.np.zeros(4, "f4")}, tiny.vocabulary())
        return path

    return write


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
