import random

import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.install.import_files import import_path
from localspec_registry.library import index
from localspec_registry.progress import ignore
from tests.support import tiny


def changed(**at):
    tokens = tiny.vocabulary()
    for token, entry in at.items():
        tokens[int(token[1:])] = entry
    return tokens


def shuffled():
    tokens = tiny.vocabulary()
    return tokens[:6] + random.Random(0).sample(tokens[6:], len(tokens) - 6)


@pytest.mark.parametrize(
    ("tokens", "match", "reason", "same_key"),
    [
        (tiny.vocabulary(), "exact", "same", True),
        (tiny.vocabulary(padding=128), "exact", "padding", True),
        (
            changed(_1=("<a>", 3), _3=("<b>", 3), _4=("<c>", 4), _5=("<d>", 3)),
            "close",
            "id 1 ",
            True,
        ),
        (changed(_70=("other", 1)), "none", "id 70 ", False),
        (changed(_4=("<a>", 3), _70=("other", 1)), "none", "id 70 ", False),
        (shuffled(), "none", "id 6 ", False),
        (tiny.large_vocabulary(900), "none", "id 263 ", False),
    ],
)
def test_vocabularies_match_exactly_closely_or_not_at_all(
    files, tmp_path, tokens, match, reason, same_key
):
    target = library.resolve(files["target"])
    draft = library.resolve(tiny.random_model(tmp_path / "d.gguf", tokens=tokens))
    vocab = pairing.check_match(target, draft)
    assert vocab.match == match == pairing.check_match(draft, target).match
    assert reason in vocab.reason
    assert (target.info.vocabulary_key == draft.info.vocabulary_key) == same_key


def test_a_named_draft_that_does_not_match_is_an_error(files, tmp_path):
    draft = tiny.random_model(tmp_path / "d.gguf", tokens=changed(_70=("other", 1)))
    with pytest.raises(localspec.LocalspecError, match="id 70"):
        localspec.load(files["target"], draft)


def test_projectors_heads_and_embedders_are_never_offered(files, tmp_path):
    folder = tmp_path / "user/.lmstudio/models/maker/model"
    folder.mkdir(parents=True)
    weights = {"blk.3.nextn.eh_proj.weight": tiny.np.zeros((4, 4), "f4")}
    for name, keys in (
        ("clip", {}),
        ("eagle3", {}),
        ("qwen35", {}),
        ("qwen3", {"pooling_type": 3}),
    ):
        tensors = (
            weights if name == "qwen35" else {"token_embd.weight": tiny.np.zeros((4, 4), "f4")}
        )
        tiny.write(folder / f"{name}.gguf", name, keys, tensors, tiny.vocabulary())
    installed, target = library.scan(), library.resolve(files["target"])
    assert (installed.models, len(installed.others)) == ([], 4)
    assert pairing.choose(target, installed) == []
    assert {pairing.check_match(target, other).match for other in installed.others} == {"none"}


def test_auto_ranks_by_name_and_then_by_what_it_measured(tmp_path):
    tiny.random_model(tmp_path / "fox2-coder-7b.gguf", layers=12)
    for name in ("fox2-coder-1b", "fox2-1b", "owl1-1b"):
        tiny.random_model(tmp_path / f"{name}.gguf", layers=1)
    tiny.random_model(tmp_path / "fox2-coder-6b.gguf", layers=11)
    tiny.random_model(tmp_path / "fox2-coder-0b.gguf", width=16, tokens=shuffled())
    import_path(tmp_path, "q8_0", ignore, quantise)
    target = library.resolve("fox2-coder-7b")
    ranked = [(c.model.name, c.usable) for c in pairing.rank(target, library.scan())]
    assert ranked == [
        ("fox2-coder-1b", True),
        ("fox2-1b", True),
        ("owl1-1b", True),
        ("fox2-coder-6b", False),
        ("fox2-coder-0b", False),
    ]
    with localspec.load("FOX2-coder-7b", threads=1) as model:
        assert model.drafts == ["fox2-coder-1b"]
        model.complete("x", speculation=2, max_tokens=200).text()
    measured = {c.model.name: c.measured for c in pairing.rank(target, library.scan())}
    assert 0 <= measured["fox2-coder-1b"] <= 1
    assert measured["fox2-1b"] is None
    pairing.record_acceptance(target, library.resolve("owl1-1b"), hits=990, tries=1000)
    assert pairing.choose(target, library.scan())[0].name == "owl1-1b"


def test_an_automatic_draft_that_does_not_load_is_left_out(files, tmp_path):
    weights = {"x": tiny.np.zeros(4, "f4")}
    broken = tiny.write(tmp_path / "broken.gguf", "llama", {}, weights, tiny.vocabulary())
    import_path(broken, "q8_0", ignore, quantise)
    with localspec.load(files["target"]) as model:
        reply = model.chat("Hi", max_tokens=2)
        assert reply.text()
    assert "broken is left out" in reply.notices[0]
    with pytest.raises(localspec.LoadError, match="cannot load"):
        localspec.load(files["target"], "broken")


def test_without_a_draft_the_model_runs_and_says_so_once(files):
    with localspec.load(files["target"]) as model:
        first, second = (model.chat("Hi", max_tokens=2) for _ in range(2))
        assert first.text()
        assert second.text()
    assert "lookup" in first.notices[0]
    assert second.notices == []


def test_a_better_draft_in_the_catalog_is_named(files):
    index.add("qwen3:8b-q4_k_m", files["target"], "imported")
    better = pairing.better_in_catalog(library.resolve("qwen3"), library.scan())
    assert better.name == "qwen3:8b-dspark"
    index.add("qwen3:14b-q4_k_m", files["good"], "imported")
    better = pairing.better_in_catalog(library.resolve("qwen3:14b"), library.scan())
    assert better.name == "qwen3:0.6b-q4_0"


def test_the_catalogs_format_of_a_draft_goes_before_its_others(tmp_path):
    sizes = {"1.7b-q4_k_m": 40, "135m-q8_0": 6, "135m-q4_0": 3}
    for name, layers in sizes.items():
        path = tiny.random_model(tmp_path / f"{name}.gguf", layers=layers)
        index.add(f"smollm2:{name}", path, "imported")
    [chosen] = pairing.choose(library.resolve("smollm2"), library.scan())
    assert chosen.name == "smollm2:135m-q8_0"
