import json
import os
import shutil

import pytest

import localspec
from localspec_registry import library, references, removal
from localspec_registry.importing import import_path
from localspec_registry.progress import ignore
from localspec_registry.references import HubReference
from tests.support import tiny


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


def test_other_programs_models_are_used_where_they_lie(files, tmp_path, monkeypatch):
    user, source = tmp_path / "user", files["target"]
    monkeypatch.setenv("LLAMA_CACHE", str(user / "llama"))
    place(source, user / ".cache/huggingface/hub/models--a--B-GGUF/snapshots/1/b-Q4_K_M.gguf")
    place(source, user / "llama/old.gguf")
    place(source, user / ".lmstudio/models/Qwen/Qwen3-8B-GGUF/Qwen3-8B-Q4_K_M.gguf")
    blob = place(source, user / ".ollama/models/blobs/sha256-abc")
    manifests = user / ".ollama/models/manifests/registry/library/fox"
    manifests.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:abc"}
    (manifests / "7b").write_text(json.dumps({"layers": [layer]}))
    (manifests / "damaged").write_text("{")
    names = [model.name for model in library.scan().models]
    assert names == ["a/b-gguf:q4_k_m", "old", "ollama/fox:7b", "qwen3:8b-q4_k_m"]
    assert library.resolve("ollama/fox:7b").path == blob
    assert library.resolve("https://huggingface.co/a/B-GGUF").name == names[0]
    with pytest.raises(localspec.LocalspecError, match="will not delete"):
        removal.plan_removal("old")


def test_a_split_model_is_one_model(load, tmp_path):
    tiny.random_model(tmp_path / "split.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    [model] = import_path(tmp_path, "q8_0", ignore)
    assert (len(parts), model.facts.size) == (3, sum(part.stat().st_size for part in parts))
    assert load(parts[1]).chat("Hi", max_tokens=3).text()
    parts[1].unlink()
    with pytest.raises(localspec.LocalspecError, match=r"00002-of-00003\.gguf is missing"):
        load("split")


def test_bad_files_get_plain_errors_and_the_listing_goes_on(files, tmp_path):
    folder = tmp_path / "user/.lmstudio/models/a/b"
    place(files["target"], folder / "good.gguf")
    bad = {
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "HTML page": b"<!DOCTYPE html><html>",
        "is empty": b"",
        "cut short": files["target"].read_bytes()[:-100],
    }
    for number, (told, data) in enumerate(bad.items()):
        (folder / f"{number}.gguf").write_bytes(data)
        with pytest.raises(localspec.LocalspecError, match=told):
            localspec.load(folder / f"{number}.gguf")
    installed = library.scan()
    assert ([m.name for m in installed.models], len(installed.broken)) == (["a/b:good"], 4)


def test_a_changed_or_moved_file_is_noticed(files, tmp_path):
    path = place(files["target"], tmp_path / "mine.gguf")
    [before] = import_path(path, "q8_0", ignore)
    tiny.random_model(path, layers=3)
    after = library.resolve("mine")
    assert (before.changed, after.changed) == (False, True)
    assert after.facts.parameters > before.facts.parameters
    moved = place(path, tmp_path / "elsewhere/mine.gguf")
    os.remove(path)
    assert "missing" in library.scan().broken[0].problem
    import_path(moved, "q8_0", ignore)
    assert library.resolve("mine").path == moved


def test_two_files_of_one_name_both_stay_and_forgetting_deletes_neither(files, tmp_path):
    paths = [place(files["target"], tmp_path / folder / "m.gguf") for folder in "ab"]
    assert [model.name for model in import_path(tmp_path, "q8_0", ignore)] == ["m", "m~2"]
    removal.remove(removal.plan_removal("m"))
    assert [model.name for model in library.scan().models] == ["m~2"]
    assert all(path.exists() for path in paths)


def test_version_1_of_the_library_opens(files, home):
    path = place(files["target"], home / "models/fox/fox.gguf")
    stamp = [path.stat().st_size, path.stat().st_mtime_ns]
    record = {"path": "fox/fox.gguf", "origin": "built", "stamp": stamp, "repo": "", "draft": None}
    (home / "library.json").write_text(json.dumps({"version": 1, "entries": {"fox": record}}))
    model = library.resolve("fox")
    assert (model.path, model.origin, model.changed) == (path, "built", False)


@pytest.mark.parametrize(("text", "told"), [("{", "damaged"), ('{"version": 99}', "newer")])
def test_a_damaged_or_newer_library_is_never_overwritten(files, home, text, told):
    home.mkdir()
    (home / "library.json").write_text(text)
    with pytest.raises(localspec.LocalspecError, match=told):
        import_path(files["target"], "q8_0", ignore)
    assert (home / "library.json").read_text() == text


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("smolm2", "Did you mean smollm2"),
        ("qwen3:8b", "localspec pull qwen3:8b"),
        ("./x.gguf", "no file"),
    ],
)
def test_an_unknown_name_says_what_to_do(name, told):
    with pytest.raises(localspec.ModelNotFoundError, match=told):
        localspec.load(name)


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("a/b:Q4_0", HubReference("a/b", "q4_0")),
        ("hf.co/a/b:Q8_0", HubReference("a/b", "q8_0")),
        ("https://huggingface.co/a/b/tree/main", HubReference("a/b")),
        ("https://huggingface.co/a/b?show_file_info=x.gguf", HubReference("a/b", file="x.gguf")),
        (
            "https://huggingface.co/a/b/resolve/v1/d/x%201.gguf?download=true",
            HubReference("a/b", None, "v1", "d/x 1.gguf"),
        ),
        ("models/x.gguf", None),
        ("../b", None),
    ],
)
def test_references(text, reference):
    assert references.parse(text) == reference
