"""A name is resolved without a scan of all models, for as long as that gives the same."""

import json
import os
import time

import pytest

from localspec.server.api_error import APIError
from localspec.server.names import ModelNames
from localspec_registry import library
from localspec_registry.library import index
from tests.support import tiny


@pytest.fixture
def scans(monkeypatch):
    """Counts them. Each seems to begin late enough for the files that it sees to be old."""
    made, scan = [], library.scan
    monkeypatch.setattr(library, "scan", lambda: made.append(1) or scan())
    monkeypatch.setattr(library, "TIMESTAMP_SECONDS", -100)
    return made


def changed(path):
    os.utime(path, (time.time() + 200,) * 2)


def test_known_names_take_no_scan(scans, files):
    index.add("fox", files["target"], "imported")
    index.add("cub", files["good"], "imported")
    served = ModelNames()
    assert [served.find(name).name for name in ["fox", "cub"] * 5] == ["fox", "cub"] * 5
    assert len(scans) == 1
    index.add("owl", files["fair"], "imported")
    assert served.find("owl").name == "owl"
    with index.editing() as records:
        del records["fox"]
    changed(index.file_path())
    with pytest.raises(APIError):
        served.find("fox")


def test_a_file_that_is_as_new_as_the_scan_is_looked_at_again(files):
    index.add("fox", files["target"], "imported")
    [fox], written = library.scan().models, index.file_path().stat().st_mtime
    assert not library.is_unchanged_since(fox, written + 1)
    assert library.is_unchanged_since(fox, time.time() + 10)


def test_a_name_follows_ollama_s_manifest_and_the_hub_s_ref(scans, tmp_path):
    ollama = tmp_path / "user/.ollama/models"
    repo = tmp_path / "user/.cache/huggingface/hub/models--acme--fox"
    manifest, ref = ollama / "manifests/host/library/m/latest", repo / "refs/main"
    served, versions = ModelNames(), ("0", "1")
    for version in versions:
        for path in ollama / f"blobs/sha256-{version}", repo / f"snapshots/{version}/fox-f32.gguf":
            path.parent.mkdir(parents=True, exist_ok=True)
            tiny.scripted_model(path, ["a"])
    for version in versions:
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{version}"}
        for path, text, name, its_version in (
            (manifest, json.dumps({"layers": [layer]}), "ollama/m", lambda p: p.name[-1]),
            (ref, version, "acme/fox", lambda p: p.parent.name),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            changed(path)
            changed(path.parent.parent)
            assert its_version(served.find(name).file.path) == version
