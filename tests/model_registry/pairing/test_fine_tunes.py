"""A fine-tune is offered the heads of its base model, and what is measured decides among them."""

import dataclasses

import pytest

import localspec
from localspec.api import plan_report
from localspec.backend.context.memory_estimate import measure_head
from localspec.backend.model.quantise import quantise
from localspec.errors import LoadError
from localspec.loading.loader import LoadedHead
from localspec_registry import library, pairing
from localspec_registry.install import removal
from localspec_registry.install.import_files import import_path
from localspec_registry.library import index
from localspec_registry.pairing import borrowed
from localspec_registry.progress import ignore
from tests.support import rules
from tests.support.head_checkpoints import contents
from tests.support.head_files import sized
from tests.support.heads import random_file

DEEP = sized(layers=24)


def install(folder):
    import_path(folder, "q8_0", ignore, quantise)


def chosen(name):
    return [draft.name for draft in pairing.choose(library.resolve(name), library.scan())]


def measure(target, draft, rate):
    target = library.resolve(target)
    draft = pairing.resolve_draft(target, draft, library.scan())
    pairing.record_acceptance(target, draft, round(1000 * rate), 1000)


@pytest.mark.parametrize("parts", [{}, {"split_max_tensors": 20}], ids=["whole", "split"])
def test_a_fine_tune_drafts_with_the_head_in_its_base_model(tmp_path, load, home, parts):
    (tmp_path / "models").mkdir()
    rules.pair(tmp_path / "models", "mtp", **parts)
    target, head = rules.pair(tmp_path, "mtp-file")
    install(tmp_path / "models")
    model = load(target, "auto")
    assert model.drafts == ["built-in:counting-mtp"]
    reply = model.complete(rules.prompt(), max_tokens=90, temperature=0, speculation=4)
    assert reply.text() == rules.text(rules.PROMPT_WORDS, 90)
    model.close()
    assert pairing.rank(library.resolve(target), library.scan())[0].measured > 0.95
    [copy] = home.rglob("*.gguf")
    assert contents(copy)[1].keys() == contents(head)[1].keys()
    planned = removal.plan_removal("counting-mtp")
    removal.remove(planned)
    # The model was only imported, and is still in its place.
    assert copy.exists()
    for file in (tmp_path / "models").iterdir():
        file.unlink()
    borrowed.delete_unused()
    assert not copy.parent.exists()


def test_only_a_model_of_the_same_shape_lends_its_head(tmp_path):
    random_file(tmp_path / "owl1.gguf", "qwen35")
    random_file(tmp_path / "deeper.gguf", "mtp", **sized(layers=6))
    random_file(tmp_path / "wider.gguf", "mtp", **sized(width=96))
    random_file(tmp_path / "headless.gguf", "qwen35")
    install(tmp_path)
    assert chosen("owl1") == []
    with pytest.raises(localspec.LocalspecError, match="headless has no built-in head"):
        localspec.load("owl1", "built-in:headless")
    with pytest.raises(localspec.LocalspecError, match="width 96"):
        localspec.load("owl1", "built-in:wider")


def test_the_base_model_s_head_comes_before_other_drafts(tmp_path):
    base = {"general.base_model.0.repo_url": "https://example.com/some/Fox2-7B"}
    random_file(tmp_path / "owl1-7b.gguf", "qwen35", metadata=base, **DEEP)
    random_file(tmp_path / "fox2-1b.gguf", "qwen35", **sized(layers=2))
    random_file(tmp_path / "eagle3-fox2-7b.gguf", "eagle3")
    random_file(tmp_path / "eagle3-elk3-7b.gguf", "eagle3")
    install(tmp_path)
    assert chosen("owl1-7b") == ["eagle3-fox2-7b"]


def test_each_head_has_a_turn_while_the_best_is_poor(tmp_path):
    random_file(tmp_path / "owl1-7b.gguf", "mtp", **DEEP)
    random_file(tmp_path / "fox2-7b.gguf", "mtp", **DEEP)
    random_file(tmp_path / "eagle3-elk3-7b.gguf", "eagle3")
    install(tmp_path)
    rates = {"built-in": 0.6, "built-in:fox2-7b": 0.69, "eagle3-elk3-7b": 0.4}
    for draft, rate in rates.items():
        assert chosen("owl1-7b") == [draft]
        measure("owl1-7b", draft, rate)
    assert chosen("owl1-7b") == ["built-in:fox2-7b"]
    measure("fox2-7b", "built-in", 0.8)
    assert chosen("fox2-7b") == ["built-in"]


def test_a_head_that_cannot_be_loaded_makes_way_for_the_next(tmp_path, load, monkeypatch):
    def refuse_eagle(head, *others):
        if head.arch.kind == "eagle3":
            raise LoadError("No room.")
        return LoadedHead(head, *others)

    random_file(tmp_path / "owl1-7b.gguf", "mtp", **DEEP)
    random_file(tmp_path / "eagle3-elk3-7b.gguf", "eagle3")
    install(tmp_path)
    measure("owl1-7b", "built-in", 0.69)
    assert chosen("owl1-7b") == ["eagle3-elk3-7b"]
    monkeypatch.setattr("localspec.loading.loader.LoadedHead", refuse_eagle)
    model = load("owl1-7b", "auto")
    assert model.drafts == chosen("owl1-7b") == ["built-in"]
    reply = model.complete("Hi", max_tokens=2)
    reply.text()
    assert "The draft head eagle3-elk3-7b is left out: No room." in reply.notices


def test_a_head_that_does_not_fit_makes_way_for_the_next(tmp_path, load, monkeypatch, home):
    def huge_unless_built_in(target, path, *others):
        estimate = measure_head(target, path, *others)
        fits = path == target and built_in_fits
        return estimate if fits else dataclasses.replace(estimate, output=1 << 50)

    def planned():
        return [model["name"] for model in plan_report.report("owl1-7b", {})["models"][1:]]

    random_file(tmp_path / "owl1-7b.gguf", "mtp", **DEEP)
    random_file(tmp_path / "eagle3-elk3-7b.gguf", "eagle3")
    install(tmp_path)
    measure("owl1-7b", "built-in", 0.69)
    monkeypatch.setattr(
        "localspec.backend.context.memory_estimate.measure_head", huge_unless_built_in
    )
    built_in_fits = True
    assert (chosen("owl1-7b"), planned()) == (["eagle3-elk3-7b"], ["built-in"])
    assert load("owl1-7b", "auto").drafts == ["built-in"]
    built_in_fits = False
    random_file(tmp_path / "owl1-1b.gguf", "qwen35", **sized(layers=2))
    random_file(tmp_path / "fox2-7b.gguf", "mtp", **DEEP)
    install(tmp_path)
    measure("owl1-7b", "built-in", 1.0)
    assert (chosen("owl1-7b"), planned()) == (["built-in"], ["owl1-1b"])
    assert list(home.rglob("*.gguf")) == []


@pytest.mark.parametrize("repo", ["some/owl1-7b-GGUF", "other/owl1-7b-GGUF"])
def test_a_model_prefers_its_own_head_to_that_of_a_copy_in_a_smaller_format(tmp_path, repo):
    path = random_file(tmp_path / "owl1-7b.gguf", "mtp", **sized(layers=4))
    quantise(path, smaller := tmp_path / "owl1-7b-q4_0.gguf", "q4_0", "", ignore)
    index.add("owl1-7b", path, "imported", "some/owl1-7b-GGUF")
    index.add("owl1-7b-q4_0", smaller, "imported", repo)
    drafts = [draft.name for draft in pairing.usable(library.resolve("owl1-7b"), library.scan())]
    heads = [name for name in drafts if name.startswith("built-in")]
    assert heads == ["built-in", *["built-in:owl1-7b-q4_0"] * repo.startswith("other")]


def test_the_base_model_s_head_in_the_catalog_is_offered_unless_a_good_one_is_here(tmp_path):
    base = {"general.base_model.0.name": "Qwen3.5 9B"}
    target = library.resolve(random_file(tmp_path / "owl.gguf", "mtp", metadata=base))
    assert pairing.better_in_catalog(target, library.scan()) is None
    measure(target.path, "built-in", 0.35)
    assert pairing.better_in_catalog(target, library.scan()).name == "qwen3.5:9b-dflash"


def test_of_two_heads_that_are_equally_right_the_one_with_a_block_wins(tmp_path):
    random_file(tmp_path / "owl1-7b.gguf", "mtp", **DEEP)
    random_file(tmp_path / "dflash-fox2-7b.gguf", "dflash")
    install(tmp_path)
    for draft in ("built-in", "dflash-fox2-7b"):
        measure("owl1-7b", draft, 0.9)
    assert chosen("owl1-7b") == ["dflash-fox2-7b"]


def test_a_copy_that_was_cut_short_is_replaced(tmp_path):
    head = borrowed.head_of(library.resolve(random_file(tmp_path / "owl.gguf", "mtp")))
    path = borrowed.in_own_file(head, ignore).path
    whole = path.read_bytes()
    path.unlink()
    path.with_suffix(".part").write_bytes(whole[:100])
    assert borrowed.in_own_file(head, ignore).path.read_bytes() == whole
    assert list(path.parent.glob("*.part")) == []
