import threading

import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.engine import outputs
from tests.support import tiny
from tests.support.planning import EXACT


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """Models of each kind with a context of 4,096 tokens."""
    folder = tmp_path_factory.mktemp("roomy")
    return {
        kind: tiny.random_model(folder / f"{kind}.gguf", kind, context=4096)
        for kind in ("llama", "gemma3", "qwen35", "mamba")
    }


@pytest.fixture
def fresh():
    """The tokens that a newly loaded model writes, alone and without speculation."""

    def tokens(path, prompt, ask="complete", context="auto", **options):
        with localspec.load(path, None, context=context, **EXACT) as model:
            reply = getattr(model, ask)(prompt, **options | {"speculation": "off"})
            reply.text()
            return reply.tokens

    return tokens


@pytest.fixture
def small_start(monkeypatch):
    """An automatic context starts with 256 tokens."""
    monkeypatch.setattr("localspec.loading.load_plan.CONTEXTS", (256,))


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of all slices of prompts that targets run from now on."""
    lengths, run = [], LlamaContext.run

    def counting(context, parts):
        if context.settings.verifies:
            # A load times passes that have logits for every row.
            lengths.extend(len(p) for p in parts if not p.parents and p.outputs < len(p))
        return run(context, parts)

    monkeypatch.setattr(LlamaContext, "run", counting)
    return lengths


@pytest.fixture
def together(monkeypatch):
    """Starts replies at one instant, and lets them run whatever their readers do.

    Gives the target's passes, each as the rows of its texts.
    """

    def run(model, replies):
        engine, passes, started = engine_of(model), [], threading.Event()
        real = LlamaContext.run

        def recording(context, parts):
            passes.extend([parts] if context is engine.target else [])
            return real(context, parts)

        with monkeypatch.context() as patch:
            patch.setattr(outputs, "_STEPS_AHEAD", 10**6)
            patch.setattr(LlamaContext, "run", recording)
            engine.thread.submit(started.wait)
            for reply in replies:
                reply._processor.poll()
            started.set()
            for reply in replies:
                try:
                    reply.text()
                except (localspec.LocalspecError, ZeroDivisionError):
                    continue  # Reading it again raises the same.
        return passes

    return run
