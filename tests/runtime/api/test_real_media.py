"""A real vision model, embedding model and reranker, pulled and converted as a user would."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import pytest

import localspec
from localspec_registry import hub
from localspec_registry.hub.download import download
from localspec_registry.library import catalog
from localspec_registry.progress import ignore
from tests.support import encoders
from tests.support.real import downloading
from tests.support.texts import finished

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smolvlm():
    with downloading("SmolVLM"):
        return localspec.pull("HuggingFaceTB/SmolVLM-256M-Instruct:q8_0", draft=False).target.path


def pulled(model, folder):
    """Its GGUF file, and the checkpoint that the reference is computed from."""
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    repo = catalog.find(model)[0].source
    with downloading("MiniLM"):
        path = localspec.pull(model).target.path
        download([hub.locate(repo, name, "main", ignore) for name in names], folder, ignore)
    return path, folder


# Within a test the hub is offline, so these are pulled before it begins.
@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    return pulled("all-minilm", tmp_path_factory.mktemp("minilm"))


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return pulled("ms-marco-minilm", tmp_path_factory.mktemp("cross-encoder"))


def test_smolvlm_reads_a_sign_and_remembers_it(smolvlm, tmp_path):
    # A wide image has few image chunks.
    sign, font = PIL.Image.new("RGB", (1024, 250), "white"), PIL.ImageFont.load_default(140)
    PIL.ImageDraw.Draw(sign).text((60, 50), "BANANA 42", "red", font)
    sign.save(path := tmp_path / "sign.jpg")
    with localspec.load(smolvlm, None) as model:
        talk = model.conversation(temperature=0, max_tokens=20)
        first = finished(talk.send("What does the sign say?", images=[path]))
        second = finished(talk.send("What colour is the text?"))
    assert "BANANA 42" in first.text()
    assert "red" in second.text().lower()
    assert second.stats.cached_tokens >= first.stats.prompt_tokens > 5 * 64


def test_minilm_gives_the_vectors_of_its_checkpoint(minilm):
    path, checkpoint = minilm
    texts = ["This is an example sentence", "Crème brûlée costs €4.50 in 東京!", "word " * 510]
    ids, vectors = zip(*(encoders.reference(checkpoint, text) for text in texts), strict=True)
    with localspec.load(path) as model:
        embeddings = model.embed(texts)
        with pytest.raises(localspec.ContextError, match="513 tokens"):
            model.embed("word " * 511)
        cat, kitten, tax = model.embed(["A cat sleeps.", "The kitten naps.", "Taxes are due."])
    assert embeddings.token_counts == [len(each) for each in ids]
    assert np.abs(np.array(embeddings) - vectors).max() < 0.001
    assert np.dot(cat, kitten) > 0.5 > 0.2 > np.dot(cat, tax)


def test_a_cross_encoder_gives_the_scores_of_its_checkpoint(cross_encoder):
    path, checkpoint = cross_encoder
    query = "When does the bakery open?"
    documents = ["Our bakery opens at six.", "The bakery sells crème brûlée.", "word " * 503]
    pairs = (encoders.reference_logit(checkpoint, query, each) for each in documents)
    ids, logits = zip(*pairs, strict=True)
    with localspec.load(path) as model:
        scores = model.rerank(query, documents)
    assert scores.token_counts == [len(each) for each in ids]
    assert [np.log(p / (1 - p)) for p in scores] == pytest.approx(logits, abs=0.03)
    assert scores[0] > 0.9 > 0.5 > scores[1] > scores[2]
