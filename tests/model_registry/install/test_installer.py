"""Installing again replaces only what is damaged, and a failure loses nothing."""

import os

import pytest

import localspec
from localspec_registry import library
from localspec_registry.install import installer, removal
from localspec_registry.library import index, projectors
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.repos import projector, pulled


@pytest.mark.parametrize("damage", ["overwritten", "with its old time", "cut", "deleted"])
@pytest.mark.parametrize("file", ["tiny-Q8_0.gguf", "mmproj-F16.gguf"])
def test_pulling_again_fetches_just_what_has_changed(hub, publish, tmp_path, file, damage):
    publish("tiny-Q8_0.gguf")
    hub.put("a/b", "mmproj-F16.gguf", projector(tmp_path / "p.gguf"))
    path = pulled("a/b").path.with_name(file)
    data, stat = path.read_bytes(), path.stat()
    path.write_bytes(data[:-40] + (b"" if damage == "cut" else b"x" * 40))
    if damage == "with its old time":
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    if damage == "deleted":
        path.unlink()
    hub.requests.clear()
    assert not pulled("a/b").changed
    assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == hub.repos["a/b"]
    whole = [name for name in hub.repos["a/b"] for get in hub.gets(name) if "Range" not in get]
    assert (whole, len(library.scan().everything)) == ([file], 1)


@pytest.mark.parametrize("file", ["tiny-Q8_0.gguf", "new-Q8_0.gguf", "new-00001-of-00002.gguf"])
def test_a_download_that_is_no_model_leaves_the_earlier_files(hub, publish, tmp_path, file):
    publish("tiny-Q8_0.gguf", "new-00001-of-00002.gguf")
    hub.put("a/b", "mmproj-F16.gguf", projector(tmp_path / "p.gguf"))
    model = pulled("a/b:q8_0")
    before = {each: each.read_bytes() for each in model.path.parent.iterdir()}, index.read()
    assert len(before[0]) == 2
    hub.put("a/b", bad := file.replace("00001", "00002"), b"<html>")
    with pytest.raises(localspec.LocalspecError, match=f"^a/b/{bad} is an HTML"):
        installer.install_published(model.name, "a/b", file, ignore)
    after = {each: each.read_bytes() for each in model.path.parent.iterdir()}, index.read()
    assert after == before


def test_a_file_that_was_only_touched_is_cleared_without_the_network(hub, publish):
    publish("tiny-Q8_0.gguf")
    os.utime(pulled("a/b").path, (1, 1))
    assert library.resolve("a/b").changed
    hub.requests.clear()
    pulled("a/b")
    assert (library.resolve("a/b").changed, hub.requests) == (False, [])


def test_the_projector_comes_and_goes_with_its_model(hub, publish, tmp_path, home):
    publish("fox-Q4_K_M.gguf", "owl-2b-Q4_K_M.gguf")
    for name in ("mmproj-owl-2b-f16", "mmproj-fox-F32", "mmproj-fox-f16"):
        hub.put("a/b", f"{name}.gguf", projector(tmp_path / "p.gguf"))
    assert projectors.find(localspec.pull("a/b", draft=False, projector=False).target) is None
    hub.faults["mmproj-fox-f16.gguf"] = [503] * 4
    assert projectors.find(pulled("a/b")) is None
    assert projectors.find(pulled("a/b")).name == "mmproj-fox-f16.gguf"
    removal.remove(removal.plan_removal("a/b"))
    assert list(home.rglob("*.gguf")) == []


def test_an_embedding_model_is_pulled_and_listed_and_drafts_for_nobody(hub, files, tmp_path):
    path = tiny.random_model(tmp_path / "e.gguf", layers=1, metadata={"llama.pooling_type": 1})
    hub.put("a/b", "e-Q8_0.gguf", path)
    pair = localspec.pull("a/b")
    assert (library.resolve("a/b"), pair.draft) == (pair.target, None)
    assert library.scan().embedders == [pair.target]
    with pytest.raises(localspec.LocalspecError, match="an embedding model, which cannot draft"):
        localspec.load(files["target"], "a/b")


def test_files_that_are_open_for_a_moment_are_waited_for(publish, held_open):
    publish("tiny-Q8_0.gguf")
    held_open |= {"tiny-Q8_0.gguf": 3, "library.json": 3}
    path = pulled("a/b").path
    assert not any(held_open.values())
    held_open["tiny-Q8_0.gguf"] = 3
    removal.remove(removal.plan_removal("a/b"))
    assert (path.exists(), index.read()) == (False, {})
