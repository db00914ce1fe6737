"""Heads are ranked by their measured acceptance."""

import json

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from tests.support import rules
from tests.support.head_files import sized
from tests.support.heads import random_file, random_pair
from tests.support.processes import localspec_command


def test_what_a_reply_measures_demotes_a_built_in_head(tmp_path):
    """Random weights stand for a head that was left in a file whose model was trained further."""
    target, _ = random_pair(tmp_path, "mtp")
    with localspec.load(target, threads=1) as model:
        assert model.drafts == ["built-in"]
        model.complete("x", speculation=1, max_tokens=200, seed=1).text()
    assert pairing.choose(library.resolve(target), library.scan()) == []


def test_a_reply_at_a_high_temperature_does_not_demote_a_good_head(tmp_path):
    target, _ = rules.pair(tmp_path, "mtp", tensors=rules.mtp_of_the_token_alone())
    with localspec.load(target, threads=1) as model:
        hot = {"temperature": 6, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
        model.complete(rules.prompt(), speculation=1, max_tokens=300, **hot).text()
    [candidate] = pairing.rank(library.resolve(target), library.scan())
    assert candidate.usable
    assert candidate.measured > 0.6


def test_a_head_outranks_a_draft_model_until_it_proves_to_be_for_other_weights(tmp_path):
    random_file(tmp_path / "fox2-7b.gguf", "qwen3", **sized(layers=24))
    random_file(tmp_path / "fox2-1b.gguf", "qwen3", **sized(layers=2))
    random_file(tmp_path / "dflash-fox2-7b.gguf", "dflash")
    random_file(tmp_path / "eagle3-owl1-7b.gguf", "eagle3")
    random_file(tmp_path / "wide.gguf", "dflash", **sized(width=96))
    import_path(tmp_path, "q8_0", ignore, quantise)
    target, installed = library.resolve("fox2-7b"), library.scan()
    names = [candidate.model.name for candidate in pairing.rank(target, installed)]
    assert names == ["dflash-fox2-7b", "fox2-1b", "eagle3-owl1-7b", "wide"]
    pairing.record_acceptance(target, library.resolve(names[0]), hits=10, tries=300)
    report = json.loads(localspec_command("pair", "fox2-7b", "--json").stdout)
    reasons = {each["name"]: each["reason"] for each in report["candidates"]}
    assert report["auto"] == ["fox2-1b"]
    assert "trained for other weights" in reasons["dflash-fox2-7b"]
    assert "width 96" in reasons["wide"]
    listed = localspec_command("list").stdout
    assert "a DFlash head for fox2-7b" in listed
    assert "a DFlash head for a model of width 96, and none here fits" in listed
