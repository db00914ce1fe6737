import contextlib
import signal
from pathlib import Path

import hypothesis
import pytest

import localspec
from localspec_registry import hub as hub_client
from tests.support import tiny
from tests.support.hub import Hub
from tests.support.planning import EXACT, eager
from tests.support.real import downloading

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A background job starts with Ctrl+C ignored, and so would the commands that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

_OTHERS_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "LLAMA_CACHE", "XDG_CACHE_HOME")


def pytest_itemcollected(item):
    if "rpc" in item.path.parent.parts[-2:]:
        item.add_marker(pytest.mark.rpc)
    # These may first download a model, or compile.
    if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the user's models or chats, and none reaches the real hub by accident."""
    monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "state"))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "user/.ollama/models"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LOCALSPEC_TRACEBACK", "1")
    for name in (*_OTHERS_FOLDERS, "HF_TOKEN", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "state"


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    """Skips the preflight of each generated model. Commands that tests run keep them."""
    monkeypatch.setattr("localspec.backend.model.preflight.check_loadable", lambda *_, **__: None)


@pytest.fixture
def hub(monkeypatch):
    with contextlib.closing(Hub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0.0, 0.0, 0.0))
        yield server


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A target, and drafts that are often right, less often right and always wrong."""
    folder = tmp_path_factory.mktemp("models")
    return {
        "target": tiny.random_model(folder / "target.gguf"),
        "good": tiny.random_model(folder / "good.gguf", noise=0.25),
        "fair": tiny.random_model(folder / "fair.gguf", noise=0.5),
        "wrong": tiny.random_model(folder / "wrong.gguf", contrary=True),
    }


@pytest.fixture
def load():
    """Loads with exact arithmetic and an eager planner, and closes after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model, draft=None, **options: eager(
            stack.enter_context(localspec.load(model, draft, **EXACT | options))
        )


@pytest.fixture(scope="session")
def smollm2():
    """The paths of the real 360M target and 135M draft, built once and kept in the user's cache."""
    with downloading("SmolLM2"):
        pair = localspec.pull("smollm2:360m-q8_0", convert=True)
    return Path(pair.target.path), Path(pair.draft.path)
