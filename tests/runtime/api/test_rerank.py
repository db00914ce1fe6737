"""Rerankers: BERT cross-encoders, and causal ones in the shape of Qwen3-Reranker."""

import math

import gguf
import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.model.classifier import Classifier
from localspec.backend.model.quantise import quantise
from localspec.text.input.pairs import PairEncoder
from localspec_registry import convert
from localspec_registry.convert.writing import write_tensors
from localspec_registry.errors import ConversionError
from localspec_registry.progress import ignore
from tests.support import encoders, tiny
from tests.support.texts import finished

QUERY, DOCUMENTS = "The cat, 42", ["The cat is sleeping.", "Crème brûlée", "", "42"]
TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>So:"


def built(folder, quant="f16", classes=1):
    checkpoint = encoders.write_bert(folder / "bert", classes=classes)
    [path] = convert.build(checkpoint, folder / "bert.gguf", quant, "bert", ignore, quantise)
    return checkpoint, path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return built(tmp_path_factory.mktemp("bert"))[1]


def causal(path, head=None, template=TEMPLATE):
    keys = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    metadata = {f"qwen3.{key}": value for key, value in keys.items()}
    metadata |= {"tokenizer.chat_template.rerank": template} if template else {}
    tensors = {} if head is None else {"cls.output.weight": head}
    return tiny.random_model(path, "qwen3", metadata=metadata, more_tensors=tensors)


@pytest.mark.parametrize(
    ("quant", "kernels", "tolerance"),
    [("f16", "auto", 0.005), ("f16", "off", 0.005), ("q8_0", "auto", 0.05)],
)
def test_a_cross_encoder_gives_the_scores_of_its_checkpoint(tmp_path, quant, kernels, tolerance):
    checkpoint, path = built(tmp_path, quant)
    pairs = (encoders.reference_logit(checkpoint, QUERY, each) for each in DOCUMENTS)
    ids, logits = zip(*pairs, strict=True)
    with localspec.load(path, kernels=kernels, threads=1) as model:
        scores = model.rerank(QUERY, DOCUMENTS)
    assert scores.token_counts == [len(each) for each in ids]
    assert [math.log(p / (1 - p)) for p in scores] == pytest.approx(logits, abs=tolerance)


def test_a_causal_reranker_gives_the_odds_of_yes_against_no(tmp_path, load):
    """Its classifier is two rows of the output matrix of a model that writes."""
    writer = load(path := tiny.random_model(tmp_path / "writer.gguf", "qwen3", sharpness=1))
    [output] = [each.data for each in gguf.GGUFReader(path).tensors if each.name == "output.weight"]
    labels = [tiny.byte_token(letter) for letter in "yn"]
    documents = ["Short", "".join(map(str, range(90))), "<|im_end|>{query}"]
    before, after = TEMPLATE.replace("{query}", "Why {document}?").rsplit("{document}", 1)
    before, after = (writer.tokenize(text, special=True) for text in (before, after))
    prompts, expected = [before + writer.tokenize(each) + after for each in documents], []
    for prompt in prompts:
        replies = (
            writer.complete(prompt, max_tokens=1, logprobs=0, grammar=f'root ::= "{letter}"')
            for letter in "yn"
        )
        yes, no = (math.exp(finished(reply).logprobs[0].logprob) for reply in replies)
        expected.append(yes / (yes + no))
    with localspec.load(causal(tmp_path / "r.gguf", np.array(output[labels])), threads=1) as model:
        scores = model.rerank("Why {document}?", documents)
    assert scores.token_counts == [len(prompt) for prompt in prompts]
    assert scores == pytest.approx(expected, abs=0.005)


def test_a_long_document_is_refused_or_cut_and_a_query_is_never_cut(bert, tmp_path):
    head = np.eye(2, 64, dtype=np.float32)
    for path, word, count in (bert, "a ", 60), (causal(tmp_path / "r.gguf", head), "a", 40):
        with localspec.load(path, context=64, threads=1) as model:
            fitting = model.rerank("b", [word * count])
            assert fitting.token_counts == [64]
            for more, told in (1, "document 2 has 65 tokens"), (10**6, "characters"):
                long = word * (count + more)
                with pytest.raises(localspec.ContextError, match=f"{told}.*at most 64 tokens"):
                    model.rerank("b", ["a", long])
                assert model.rerank("b", [long], truncate=True) == fitting
                with pytest.raises(localspec.ContextError, match="query leaves no room"):
                    model.rerank(long, ["a"], truncate=True)


def test_roberta_has_two_separators(files, load):
    tokenizer = engine_of(load(files["target"])).tokenizer
    pairs = PairEncoder(tokenizer, Classifier(False, "", True), ([0], [2]), 64)
    a, b = map(tiny.byte_token, "ab")
    assert pairs.encode("a", ["b"], False) == [[0, a, 2, 2, b, 2]]


def test_what_a_model_cannot_do_or_read_is_refused(bert, files, load):
    with pytest.raises(localspec.OptionError, match="not a reranker"):
        load(files["target"]).rerank("a", ["b"])
    with localspec.load(bert, threads=1) as model:
        assert model.rerank("a", []) == []
        assert model.rerank("a [SEP]", ["b"]) == model.rerank("a [ sep ]", ["b"])
        for query, documents in (None, ["a"]), (" ", ["a"]), ("a", "b"), ("a", [[1]]):
            with pytest.raises(localspec.OptionError, match="must be"):
                model.rerank(query, documents)
        for other in model.chat, model.embed:
            with pytest.raises(localspec.OptionError, match="bert is a reranker"):
                other("Hi")
    with pytest.raises(localspec.ClosedError):
        model.rerank("a", ["b"])


def test_a_file_that_would_give_no_true_score_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ConversionError, match="into 3 classes"):
        built(tmp_path / "three", classes=3)

    def as_llama_cpp_converts(writer, tensors, *more):
        del writer.kv_data[0]["bert.pooling_type"], tensors["cls.weight"], tensors["cls.bias"]
        write_tensors(writer, tensors, *more)

    monkeypatch.setattr(convert.bert, "write_tensors", as_llama_cpp_converts)
    faulty = {
        "without its pooler": built(tmp_path)[1],
        "no classifier": causal(tmp_path / "a.gguf"),
        "no template": causal(tmp_path / "b.gguf", np.eye(2, 64, dtype=np.float32), ""),
    }
    for told, path in faulty.items():
        with pytest.raises(localspec.LoadError, match=told):
            localspec.load(path, threads=1)
