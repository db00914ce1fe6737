"""In repos as publishers lay them out, each name selects one file, and the right one."""

import pytest

import localspec
from localspec_registry import library
from localspec_registry.install import removal
from tests.support.heads import random_file
from tests.support.hub import COMMIT
from tests.support.repos import LINK, holds, pulled


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "files",
    [
        ("tiny-Q4_K_M.gguf", "tiny-coder-Q4_K_M.gguf"),
        ("tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf"),
        ("tiny-Q4_K_M.gguf", "old/tiny-Q4_K_M.gguf"),
        ("Tiny-Q4_K_M.gguf", "tiny-q4_k_m.gguf"),
    ],
)
def test_files_that_share_a_tag_do_not_share_a_name(hub, publish, files, order):
    publish(*files)
    meant = {"a/b:Q4_K_M": files[0], LINK + files[1]: files[1], LINK + files[0]: files[0]}
    for name in list(meant)[:2][::order]:
        assert holds(pulled(name), hub, meant[name])
    assert len(library.scan().models) == 2
    for name, file in (meant | {"a/b": files[0]}).items():
        assert holds(library.resolve(name), hub, file)


@pytest.mark.parametrize("names", [("a b", "a_b"), ("模型", "别的")])
def test_names_that_a_folder_cannot_spell_keep_their_own_files(hub, publish, names):
    files = [f"{name}-Q4_0.gguf" for name in names]
    publish("t-Q4_0.gguf", *files)
    first, second = (pulled(LINK + file) for file in files)
    assert (holds(first, hub, files[0]), holds(second, hub, files[1])) == (True, True)
    removal.remove(removal.plan_removal(first.name))
    assert holds(library.resolve(LINK + files[1]), hub, files[1])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/b", "Q4_K_M/m.gguf"),
        ("hf.co/a/b:latest", "Q4_K_M/m.gguf"),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "Q8_0/m.gguf"),
        ("https://huggingface.co/a/b/tree/main/old/v1/", "old/v1/m-Q8_0.gguf"),
        ("a/b:Other-F16.gguf", "other-F16.gguf"),
    ],
)
def test_a_folders_link_and_ollamas_spellings_mean_their_file(hub, publish, name, file):
    publish("F16/m.gguf", "Q4_K_M/m.gguf", "Q8_0/m.gguf", "old/v1/m-Q8_0.gguf", "other-F16.gguf")
    assert holds(pulled(name), hub, file)
    assert holds(library.resolve(name), hub, file)


def test_a_link_never_runs_another_file_or_revision(hub, publish):
    publish("tiny-Q4_K_M.gguf", "tiny-coder-Q4_K_M.gguf")
    first = pulled("a/b:q4_k_m")
    pinned = LINK.replace("main", COMMIT) + "tiny-Q4_K_M.gguf"
    for link in (LINK + "tiny-coder-Q4_K_M.gguf", pinned):
        with pytest.raises(localspec.ModelNotFoundError, match="not installed"):
            library.resolve(link)
    assert pulled(pinned) == library.resolve(pinned) != first
    assert library.resolve("a/b:q4_k_m") == first


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mtp-file", "mtp-tiny-Q8_0.gguf"),
        ("assistant", "t-Q4_K_M.gguf"),
        ("dspark", "tiny-Q4_0.gguf"),
        ("eagle3", "eagle3-tiny-F16.gguf"),
    ],
)
def test_the_header_keeps_a_head_from_being_the_target(hub, publish, tmp_path, kind, name):
    hub.put("a/b", name, random_file(tmp_path / "h.gguf", kind))
    with pytest.raises(localspec.ModelNotFoundError, match=f"a draft head.*{LINK}{name}"):
        pulled("a/b")
    publish("tiny-MTP-UD-IQ2_XXS.gguf")
    assert holds(pulled("a/b"), hub, "tiny-MTP-UD-IQ2_XXS.gguf")
    assert [pulled(LINK + name)] == library.scan().heads
    with pytest.raises(localspec.ModelNotFoundError, match=r"Choose from: iq2_xxs\."):
        pulled(f"a/b:{name[:-5].rpartition('-')[2]}")


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("UD-Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("q4_k_xl", "tiny-Q4_K_XL.gguf"),
        ("Mxfp4_Moe", "tiny-MXFP4_MOE.gguf"),
        ("f16", "tiny-longer.f16.gguf"),
        ("i1-Q6_K", "tiny.i1-Q6_K.gguf"),
        ("APEX-Compact", "tiny-APEX-Compact.gguf"),
        ("Q5_0", "Q5_0/model.gguf"),
    ],
)
def test_any_tag_that_a_name_ends_in_pulls_and_runs_it(hub, publish, tag, file):
    others = ["tiny-UD-Q4_K_XL.gguf", "tiny-Q4_K_XL.gguf", "tiny-BF16.gguf", "Q3_K/model.gguf"]
    publish(*dict.fromkeys([*others, file]))
    for other in others:
        pulled(LINK + other)
    assert holds(pulled(f"a/b:{tag}"), hub, file)
    assert holds(library.resolve(f"A/B:{tag.swapcase()}"), hub, file)
    removal.remove(removal.plan_removal(f"a/b:{tag}"))
    assert not any(holds(model, hub, file) for model in library.scan().models)
