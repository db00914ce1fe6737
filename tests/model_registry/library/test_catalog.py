"""The catalog's entries agree with each other, and with what the pinned llama.cpp runs."""

import re

import pytest

from localspec_registry.library import catalog
from localspec_registry.metadata import graphs, modelfile

FILES = {file for entry in catalog.entries() for file in (entry, *entry.fallbacks, *entry.heads)}


def test_names_and_drafts_are_consistent():
    for entry in catalog.entries():
        assert catalog.find(entry.name.upper()) == [entry]
        assert all(catalog.find(head.name) == [head] for head in entry.heads)
        assert 0 < len(entry.description) <= 76
        assert set(entry.capabilities) <= {"tools", "thinking"}
        assert not entry.second_head or (entry.built_in_head and entry.heads)
        if entry.draft:
            [draft] = catalog.find(entry.draft)
            assert draft.size < entry.size
            assert draft.vocabulary_key == entry.vocabulary_key
    assert all(catalog.find(name)[0].name == name for name in catalog.STARTERS)
    assert catalog.find("smollm2")[0].name == "smollm2:1.7b-q4_k_m"
    assert {e.quant for e in catalog.find("smollm2:135m")} == {"f16", "q8_0", "q4_k_m", "q4_0"}


@pytest.mark.parametrize(
    ("ollamas", "ours"),
    [
        ("llama3.2:latest", "llama3.2:3b-q4_k_m"),
        ("llama3.1:8b-instruct-q4_K_M", "llama3.1:8b-q4_k_m"),
        ("smollm2:135m-instruct-fp16", "smollm2:135m-f16"),
        ("deepseek-r1", "r1-distill-qwen:7b-q4_k_m"),
        ("deepseek-r1:1.5b-qwen-distill-q8_0", "r1-distill-qwen:1.5b-q8_0"),
        ("qwen3:30b", "qwen3:30b-a3b-q4_k_m"),
        ("qwen3:4b-instruct-2507-q4_K_M", "qwen3:4b-instruct-q4_k_m"),
        ("qwen3.8:27b-mtp-q4_K_M", "qwen3.8:27b-q4_k_m"),
        ("gemma4:26b", "gemma4:26b-a4b-q4_0"),
        ("ornith:35b", "ornith1.0:35b-a3b-q4_k_m"),
        ("all-minilm:l6-v2", "all-minilm:22m-f16"),
        ("nomic-embed-text:latest", "nomic-embed-text:137m-f16"),
        # These are other weights, or another format, than any in the catalog.
        ("deepseek-r1:8b", None),
        ("llama3.1:8b-text-q4_K_M", None),
        ("qwen3:30b-instruct", None),
        ("llama3.1:8b-instruct-q8_0", None),
    ],
)
def test_ollamas_names_mean_the_same_model(ollamas, ours):
    assert [entry.name for entry in catalog.find(ollamas)[:1]] == ([ours] if ours else [])


def test_no_name_means_two_models():
    for entry in catalog.entries():
        for name in (entry.model, *entry.aliases):
            assert {each.model for each in catalog.find(name)} == {entry.model}
            assert catalog.find(f"{name}-{entry.quant}") == [entry]


def test_files_are_well_formed_and_listed_once():
    for file in FILES:
        assert file.source or (file.repo and file.file)
        assert re.fullmatch("([0-9a-f]{64})?", file.sha256)
        assert re.fullmatch("([0-9a-f]{40})?", file.revision)
        if file.file:
            assert catalog.published_as(file.repo, file.file) == file
            assert file.is_head or modelfile.quant(file.file) == file.quant


def test_llama_cpp_can_run_each_head_with_its_model():
    targets = {"mtp": graphs.MTP, "assistant": ("gemma4",)}
    for entry in catalog.entries():
        kinds = [head.quant for head in entry.heads] + ["mtp"] * entry.built_in_head
        for kind in kinds:
            assert entry.architecture in targets.get(kind, graphs.LAYER_INPUTS), entry.name
        assert all(head.architecture == entry.architecture for head in entry.heads)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("Qwen_Qwen3.5-9B-Q8_0.gguf", "qwen3.5:9b"),
        ("Q8_0/Huihui-Qwen3.6-35B-A3B-abliterated-Q8_0.gguf", "qwen3.6:35b-a3b"),
        ("gemma-4-26B-A4B-it-UD-Q4_K_XL.gguf", "gemma4:26b-a4b"),
        ("Qwen3-8B-Q8_0.gguf", "qwen3:8b"),
        ("Qwen3.8-27B-Q8_0.gguf", "qwen3.8:27b"),
        ("Qwen3.5-27B-Q8_0.gguf", None),
    ],
)
def test_a_file_names_the_model_whose_heads_it_may_use(file, name):
    found = catalog.named_in(file)
    assert (found and f"{found.family}:{found.scale}") == name
