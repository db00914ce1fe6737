import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, storage
from localspec_registry.install import removal
from localspec_registry.install.import_files import import_path
from localspec_registry.library import discovery, projectors, references
from localspec_registry.library.references import HubReference
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.systems import wine_lacks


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
    [model] = import_path(tmp_path, "q8_0", ignore, quantise)
    assert (len(parts), model.info.size) == (3, sum(part.stat().st_size for part in parts))
    with load(parts[1]) as whole:
        assert whole.chat("Hi", max_tokens=3).text()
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
    [before] = import_path(path, "q8_0", ignore, quantise)
    tiny.random_model(path, layers=3)
    after = library.resolve("mine")
    assert (before.changed, after.changed) == (False, True)
    assert after.info.parameters > before.info.parameters
    moved = place(path, tmp_path / "elsewhere/mine.gguf")
    os.remove(path)
    assert "missing" in library.scan().broken[0].problem
    import_path(moved, "q8_0", ignore, quantise)
    assert library.resolve("mine").path == moved


def test_two_files_of_one_name_both_stay_and_forgetting_deletes_neither(files, tmp_path):
    paths = [place(files["target"], tmp_path / folder / "m.gguf") for folder in "ab"]
    assert [model.name for model in import_path(tmp_path, "q8_0", ignore, quantise)] == ["m", "m~2"]
    removal.remove(removal.plan_removal("m"))
    assert [model.name for model in library.scan().models] == ["m~2"]
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize(("text", "told"), [("{", "damaged"), ('{"version": 99}', "newer")])
def test_a_damaged_or_newer_library_is_never_overwritten(files, home, text, told):
    home.mkdir()
    (home / "library.json").write_text(text)
    with pytest.raises(localspec.LocalspecError, match=told):
        import_path(files["target"], "q8_0", ignore, quantise)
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
def test_links_and_repo_names_are_parsed(text, reference):
    assert references.parse(text) == reference


def ollama(root, name, source, digest="abc", projector=None):
    layers = {"model": digest} | ({"projector": projector} if projector else {})
    manifest = root / "manifests/registry.ollama.ai" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{each}"}
        for kind, each in layers.items()
    ]
    manifest.write_text(json.dumps({"layers": listed}))
    return place(source, root / f"blobs/sha256-{digest}")


def test_ollamas_names_work_as_they_do_there(files, tmp_path):
    root = tmp_path / "user/.ollama/models"
    ours = ollama(root, "library/tiny/1b", files["target"], projector="f")
    ollama(root, "library/tiny/latest", files["target"], projector="f")
    theirs = ollama(root, "ann/tiny/latest", files["good"], "def")
    for name in ("ollama/tiny", "Ollama/Tiny:latest", "ollama/tiny:1b"):
        assert library.resolve(name).path == ours
    assert library.resolve("ollama/ann/tiny").path == theirs
    assert projectors.find(library.resolve("ollama/tiny")) == root / "blobs/sha256-f"
    assert len(library.scan().models) == 2
    with pytest.raises(localspec.ModelNotFoundError, match=r"Ollama has no .* ollama/tiny:1b\?"):
        library.resolve("ollama/tiny:2b")


def test_a_name_that_ollama_has_installed_points_to_that_copy(files, tmp_path):
    for name, file in (("library/qwen3/latest", "target"), ("library/owl/1b", "good")):
        ollama(tmp_path / "user/.ollama/models", name, files[file])
    for name in ("qwen3", "owl:1b"):
        with pytest.raises(localspec.ModelNotFoundError, match=f"Name (it )?ollama/{name}"):
            library.resolve(name)
    with pytest.raises(localspec.ModelNotFoundError, match=r"not installed\. Get it"):
        library.resolve("qwen3:4b")


def test_the_models_of_ollamas_service_are_listed_or_their_folder_is_named(
    files, tmp_path, monkeypatch
):
    service, scandir = tmp_path / "service", os.scandir
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(discovery, "OLLAMA_SERVICES", (service,))
    ollama(tmp_path / "user/.ollama/models", "library/fox/1b", files["target"])
    ollama(service, "library/owl/1b", files["good"])
    assert [model.name for model in library.scan().models] == ["ollama/fox:1b", "ollama/owl:1b"]

    def refusing(path):
        """Permissions do not hold back root, who may be running this."""
        if str(path).startswith(str(service)):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    installed = library.scan()
    assert [model.name for model in installed.models] == ["ollama/fox:1b"]
    assert re.match(
        f"{re.escape(str(service))}.* may not be read.*usermod", installed.broken[0].problem
    )


@pytest.mark.parametrize("searched", ["user/.lmstudio/models", "imported"])
@wine_lacks("symbolic links")
def test_links_are_followed_and_each_file_is_listed_once(files, tmp_path, searched):
    real = place(files["target"], tmp_path / "disk/tiny-GGUF/tiny-Q8_0.gguf")
    folder = tmp_path / searched / "acme"
    folder.mkdir(parents=True)
    links = {"tiny-GGUF": real.parent, "twice": real.parent, "loop": folder.parent}
    links |= {"self": folder / "self", "dead": tmp_path / "no", "dead.gguf": tmp_path / "no"}
    for name, target in (links | {"z.gguf": real}).items():
        (folder / name).symlink_to(target)
    if searched == "imported":
        import_path(folder.parent, "q8_0", ignore, quantise)
    installed = library.scan()
    assert [model.path for model in installed.models] == [folder / "tiny-GGUF" / real.name]
    assert installed.broken == []


@pytest.mark.parametrize("main", ["1" * 40, "9" * 40])
def test_the_hubs_cache_gives_the_snapshot_that_main_names(files, tmp_path, main):
    repo = tmp_path / "user/.cache/huggingface/hub/models--a--b"
    paths = {
        commit: place(files["target"], repo / "snapshots" / commit / "tiny-Q8_0.gguf")
        for commit in ("1" * 40, "9" * 40)
    }
    coder = place(files["good"], repo / "snapshots" / main / "tiny-Coder-Q8_0.gguf")
    place(files["wrong"], repo / "snapshots" / ("5" * 40) / "o-Q8_0.gguf")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(main)
    for name in ("a/b", "a/b:Q8_0", "a/b:tiny-q8_0", "hf.co/a/b/blob/main/tiny-Q8_0.gguf"):
        assert library.resolve(name).path == paths[main]
    for commit, path in paths.items():
        assert library.resolve(f"hf.co/a/b/blob/{commit}/tiny-Q8_0.gguf").path == path
    assert library.resolve("a/b:coder-q8_0").path == coder


def many(source, folder, count):
    return [place(source, folder / f"model{number}.gguf") for number in range(count)]


def test_imports_at_once_lose_no_entry(files, tmp_path):
    paths = [path for name in "abc" for path in many(files["target"], tmp_path / name, 12)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: import_path(tmp_path / name, "q8_0", ignore, quantise), "abc"))
    assert sorted(model.path for model in library.scan().models) == sorted(paths)


def test_a_folder_is_imported_with_one_scan_and_one_write(files, tmp_path, monkeypatch):
    many(files["target"], tmp_path / "many", 20)
    written, write = [], storage.write
    monkeypatch.setattr(
        storage, "write", lambda p, *more: written.append(p.name) or write(p, *more)
    )
    scans, scan = [], library.scan
    monkeypatch.setattr(library, "scan", lambda: scans.append(1) or scan())
    assert len(import_path(tmp_path / "many", "q8_0", ignore, quantise)) == 20
    assert (written, scans) == (["headers.v1.json", "library.json"], [1])


def test_a_load_scans_the_library_once(load, files, monkeypatch):
    scans, scan = [], library.scan
    monkeypatch.setattr(library, "scan", lambda: scans.append(1) or scan())
    load(files["target"], files["good"])
    assert scans == [1]


@pytest.fixture
def version_1(files, home):
    """`cub` came with `fox`, and `chick` was there before `owl`."""
    entries = {}
    for name, draft in {"fox": "cub", "cub": None, "chick": None, "owl": "chick"}.items():
        path = place(files["target"], home / f"models/{name}/{name}-Q8_0.gguf")
        entries[name] = {
            "path": f"{name}/{path.name}",
            "origin": "downloaded",
            "stamp": [path.stat().st_size, path.stat().st_mtime_ns],
            "repo": f"a/{name}",
            "draft": draft,
        }
    (home / "library.json").write_text(json.dumps({"version": 1, "entries": entries}))
    return entries


@pytest.mark.parametrize("killed_at", ["json.dump", "os.fsync", "os.replace", None])
def test_version_1_is_migrated_whole_or_not_at_all(version_1, files, home, killed_at):
    kill = f"{killed_at} = lambda *_, **__: os._exit(9)" if killed_at else ""
    program = (
        f"import json, os; from localspec_registry.library import index\n{kill}\n"
        "index.change('fox', revision='main')"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == (9 if killed_at else 0)
    stored = json.loads((home / "library.json").read_text())
    assert stored["version"] == (1 if killed_at else 2)
    assert all(stored["entries"][n].items() >= old.items() for n, old in version_1.items())
    assert library.resolve("hf.co/a/fox/blob/main/fox-Q8_0.gguf").name == "fox"
    assert not any(model.changed for model in library.scan().models)
    assert removal.plan_removal("fox").delete == ["fox", "cub"]
    assert removal.plan_removal("owl").delete == ["owl"]
