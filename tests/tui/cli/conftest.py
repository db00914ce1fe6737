import pytest

import localspec
from localspec.settings.values import settings_path
from localspec_tui.cli import replies
from tests.support import tiny


@pytest.fixture
def usual(tmp_path):
    """The model of the settings, which answers "usual"."""
    path = tiny.scripted_model(tmp_path / "usual.gguf", ["usual"], context=2048)
    settings_path().parent.mkdir(parents=True, exist_ok=True)
    settings_path().write_text(f"model = '{path}'\n[load]\ndraft = 'none'\nthreads = 1\n", "utf-8")
    return path


@pytest.fixture
def sent(monkeypatch):
    """The messages of each request that `run` starts, as pairs of a role and a text."""
    requests, start = [], replies.start

    def noting(model: localspec.Model, prompt, system, *rest):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first = [("system", system)] if system else []
        requests.append(first + [(each["role"], each["content"]) for each in messages])
        return start(model, prompt, system, *rest)

    monkeypatch.setattr(replies, "start", noting)
    return requests
