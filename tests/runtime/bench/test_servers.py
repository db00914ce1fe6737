import contextlib

import pytest

from localspec.bench import servers
from tests.support import heads


@pytest.fixture
def drafting(monkeypatch):
    """What llama-server is told of drafts, for a model and the user's flags."""
    monkeypatch.setattr(servers, "serving", lambda command: contextlib.nullcontext((command, 0)))

    def run(model, flags=""):
        with servers.llama_server("llama-server", model, {}, flags.split()) as server:
            words = list(map(str, server.client))
        return " ".join(words[words.index("--cache-ram") + 2 :])

    return run


@pytest.mark.parametrize(
    ("kind", "name"),
    [("mtp", "mtp"), ("assistant", "mtp"), ("dspark", "dspark"), ("eagle3-d2t", "eagle3")],
)
def test_the_peer_drives_our_head_as_its_kind(load, tmp_path, drafting, kind, name):
    target, head = heads.random_pair(tmp_path, kind)
    model, file = load(target, head or "auto"), f" -md {head}" if head else ""
    assert drafting(model, "-fa on") == f"--spec-type draft-{name}{file} -fa on"
    both = f"--spec-type ngram-mod,draft-{name}"
    assert drafting(model, both) == f"{file} {both}".strip()
    assert drafting(model, "--spec-type none") == "--spec-type none"


def test_the_peer_gets_a_draft_model_where_there_is_no_head(load, files, drafting):
    model = load(files["target"], files["good"])
    assert drafting(model) == f"--spec-type draft-simple -md {files['good']}"
    assert drafting(load(files["target"])) == ""
