import pytest

from localspec.engine import model_runner
from tests.support import oracle

CHAIN, GREEDY = 4, {"max_tokens": 48, "temperature": 0}


@pytest.fixture(scope="package")
def driver(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("oracle"))


@pytest.fixture
def compare(driver, load, monkeypatch):
    """Checks each chain of a reply against llama.cpp's after the same text. Gives its stats."""
    ours, verify = {}, model_runner.verify

    def verifying(tree, batch, logits):
        ours[len(tree.request.token_ids)] = batch.tokens[1:]
        return verify(tree, batch, logits)

    def run(kind, target, head, prompt, depth=CHAIN, count=CHAIN, **options):
        model = load(target, head or "built-in", kernels="off")
        ours.clear()
        reply = model.complete(prompt, speculation=count, **GREEDY | options)
        reply.text()
        read = model.tokenize(prompt)
        theirs = oracle.drafts(driver, kind, target, head, [*read, *reply.tokens], len(read), count)
        # The last chains are cut short, and a block's drafts depend on its length.
        chains = {length: chain[:depth] for length, chain in ours.items() if len(chain) == count}
        assert len(set(map(tuple, chains.values()))) >= GREEDY["max_tokens"] // (CHAIN + 1)
        assert chains == {length: theirs[length][:depth] for length in chains}
        return reply.stats

    monkeypatch.setattr(model_runner, "verify", verifying)
    return run
