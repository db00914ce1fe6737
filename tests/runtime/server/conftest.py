import contextlib

import pytest

import localspec
from localspec.api.embedding_model import EmbeddingModel
from localspec.api.model import Model
from tests.support import tiny
from tests.support.planning import EXACT, eager
from tests.support.serving import TEXT, caller, serving

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *given, **settings: stack.enter_context(serving(*given, **settings))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Servers that many tests use, since starting one takes longer than a test."""
    folder = tmp_path_factory.mktemp("served")

    @contextlib.contextmanager
    def at_home():
        with pytest.MonkeyPatch.context() as patch:
            for name in ("LOCALSPEC_HOME", "HOME", "USERPROFILE"):
                patch.setenv(name, str(folder))
            patch.setattr("localspec.backend.model.preflight.check_loadable", lambda *_, **__: None)
            yield

    def start(write):
        with at_home():
            model = localspec.load(write(folder), None, **EXACT)
            model = model if isinstance(model, EmbeddingModel) else eager(model)
        stack.enter_context(model)
        return stack.enter_context(serving(model))

    stack = contextlib.ExitStack()
    yield start
    with at_home():
        stack.close()


@pytest.fixture(scope="session")
def letters(shared):
    """Answers anything with `TEXT`."""
    return shared(lambda folder: tiny.scripted_model(folder / "letters.gguf", list(TEXT)))


@pytest.fixture(scope="session")
def agent(shared):
    return shared(lambda folder: caller(folder / "agent.gguf"))


@pytest.fixture(scope="session")
def coder(shared):
    pieces = ["x = 1", "\n ", "   y", "\n", "z", "<|eot_id|>", *FIM[:2], FIM[3], "<|eom_id|>"]
    special = dict.fromkeys([*FIM, "<|eot_id|>", "<|eom_id|>"], 3)
    return shared(
        lambda folder: tiny.scripted_model(
            folder / "coder.gguf", [*pieces, FIM[2]], special=special, loop=True, context=2048
        )
    )


@pytest.fixture
def asked(monkeypatch):
    """The prompt and the options of each call that reaches a model."""
    calls = []

    def spy(method):
        def record(model, prompt, *more, **options):
            calls.append({"prompt": prompt, "system": more and more[0], **options})
            return method(model, prompt, *more, **options)

        monkeypatch.setattr(Model, method.__name__, record)

    spy(Model.chat)
    spy(Model.complete)
    return calls
