import json
import threading

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import convert
from localspec_registry.progress import ignore
from tests.support import encoders, gpu, tiny

TEXTS = ["The cat is sleeping.", "Crème brûlée, 42", "", "Ab € c"]


def built(folder, quant="f16", **options):
    checkpoint = encoders.write_bert(folder / "bert", **options)
    return checkpoint, convert.build(
        checkpoint, folder / "bert.gguf", quant, "bert", ignore, quantise
    )[0]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return built(tmp_path_factory.mktemp("bert"))[1]


@pytest.mark.parametrize(
    ("pooling", "quant", "kernels", "tolerance"),
    [
        ("mean_tokens", "f16", "auto", 0.002),
        ("cls_token", "f16", "off", 0.002),
        ("mean_tokens", "q8_0", "auto", 0.02),
    ],
)
def test_a_bert_gives_the_vectors_of_its_checkpoint(tmp_path, pooling, quant, kernels, tolerance):
    checkpoint, path = built(tmp_path, quant, pooling=pooling)
    ids, vectors = zip(*(encoders.reference(checkpoint, t, pooling) for t in TEXTS), strict=True)
    with localspec.load(path, kernels=kernels, threads=1) as model:
        embeddings = model.embed(TEXTS)
        assert model.embed(list(ids)) == embeddings
        assert model.embed(TEXTS[0]) == embeddings[:1]
        assert model.tokenize(TEXTS[0]) == ids[0][1:-1]
    assert embeddings.token_counts == [len(each) for each in ids]
    assert np.abs(np.array(json.loads(json.dumps(embeddings))) - vectors).max() < tolerance


def test_a_text_beyond_the_positions_is_refused_or_cut(bert):
    with localspec.load(bert, context=10_000, threads=1) as model:
        assert model.context == 64
        fitting = model.embed("a " * 62)
        for text, told in [("a " * 63, "Text 2 has 65 tokens"), ("a " * 10**6, "characters")]:
            with pytest.raises(localspec.ContextError, match=f"{told}.*at most 64 tokens"):
                model.embed(["b", text])
            assert model.embed(text, truncate=True) == fitting


@pytest.mark.parametrize("texts", [None, b"a", [None], [[-1]], [[10**6]], [[True]], [[]], [1, 2]])
def test_what_is_no_text_is_refused(bert, texts):
    with localspec.load(bert, threads=1) as model, pytest.raises(localspec.OptionError):
        model.embed(texts)


def test_an_embedding_model_says_that_it_cannot_write(bert):
    with localspec.load(bert, threads=1) as model:
        assert (model.name, model.drafts, model.embed([])) == ("bert", [], [])
        assert model.detokenize(model.tokenize("[CLS]", special=True)) == "[CLS]"
        assert len(model.tokenize("[CLS]")) > 1
        assert not model.capabilities
        for write in (model.chat, model.complete, model.conversation):
            with pytest.raises(localspec.OptionError, match="bert is an embedding model"):
                write("Hi")
    for texts in ("a", [[1]]):
        with pytest.raises(localspec.ClosedError):
            model.embed(texts)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_language_model_gives_the_mean_over_all_its_chunks(tmp_path, load, architecture):
    """The same weights, marked as an embedding model, are pooled by llama.cpp in one pass."""
    texts = ["Hi", "".join(map(str, range(300)))]
    writer = tiny.random_model(tmp_path / "a.gguf", architecture, context=1024)
    marks = {f"{architecture}.pooling_type": 1}
    pooler = tiny.random_model(tmp_path / "b.gguf", architecture, context=1024, metadata=marks)
    with localspec.load(pooler, threads=1) as model:
        expected = model.embed(texts)
    embeddings = load(writer).embed(texts)
    assert embeddings.token_counts == [2, 790]
    assert np.abs(np.array(embeddings) - expected).max() < 0.002


def test_a_model_that_pools_its_last_token_sees_the_whole_text(tmp_path):
    path = tiny.random_model(tmp_path / "a.gguf", metadata={"llama.pooling_type": 3})
    with localspec.load(path, threads=1) as model:
        one, other, again = model.embed(
            ["x" * 60 + "z" * 9, "y" * 60 + "z" * 9, "x" * 60 + "z" * 9]
        )
    assert one == again
    assert np.dot(one, other) < 0.99


def test_threads_embed_while_a_reply_is_decoded(files, load):
    model = load(files["target"])
    texts = [letter * 150 for letter in "abcd"]
    alone, text = model.embed(texts), model.complete("Hi", temperature=0, max_tokens=60).text()
    results = {}
    threads = [
        threading.Thread(target=lambda t=t: results.update({t: model.embed(t)[0]})) for t in texts
    ]
    for thread in threads:
        thread.start()
    assert model.complete("Hi", temperature=0, max_tokens=60).text() == text
    for thread in threads:
        thread.join()
    assert [results[each] for each in texts] == alone


@pytest.mark.gpu
def test_a_gpu_embeds_as_the_cpu_does(tmp_path, bert):
    target = gpu.model_file(tmp_path / "target.gguf")
    for path, on_gpu in [(target, gpu.on_gpu)] + [(bert, localspec.load)] * (not gpu.RPC):
        with on_gpu(path) as model, gpu.on_cpu(path) as judge:
            assert model.device != judge.device
            difference = np.subtract(model.embed(TEXTS[:2]), judge.embed(TEXTS[:2]))
        assert np.abs(difference).max() < 0.01
