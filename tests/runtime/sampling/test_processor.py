import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localspec
from localspec.backend.interface import TopKLogits
from localspec.backend.sampling.chain import TokenHistory
from localspec.options import request_options
from localspec.sampling.processor import LogitsProcessor
from tests.support import templates, tiny
from tests.support.planning import as_on_a_gpu
from tests.support.samplers import whole_row
from tests.support.sequences import target_sequence

SIZE = 3000


class Mask:
    free = False

    def __init__(self, allowed):
        self.allowed, self.asked = allowed, 0

    def allows(self, ids):
        verdicts = self.allowed if ids is None else self.allowed[ids]
        self.asked += len(verdicts)
        return verdicts

    def accept(self, token):
        pass


def on_a_gpu(row, whole):
    ids = np.sort(np.argsort(-row)[:64])
    return TopKLogits(np.array([row[ids], ids], np.float32), whole)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "v.gguf"
    with templates.tokenizer(tiny.write(path, "llama", {}, {}, tiny.large_vocabulary(SIZE))) as own:
        yield own


@settings(max_examples=600)
@given(
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([0.5, 3, 10]),
    share=st.sampled_from([0.001, 0.05, 0.5, 1]),
    shift=st.sampled_from([0, -100, -2, 8]),
    on_device=st.booleans(),
    xtc=st.booleans(),
    given=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 0.8, 0.8]),
            "top_k": st.sampled_from([0, 1, 5, 40, 300]),
            "top_p": st.sampled_from([0.5, 0.95, 1]),
            "min_p": st.sampled_from([0, 0.05]),
            "typical_p": st.sampled_from([1, 1, 0.2, 0.9]),
            "top_n_sigma": st.sampled_from([-1, -1, 0.3, 2]),
            "xtc_threshold": st.sampled_from([0.02, 0.1, 0.6]),
            "repeat_penalty": st.sampled_from([1, 1, 0.3, 2]),
            "repeat_last_n": st.sampled_from([64, 0, 5, -1]),
            "presence_penalty": st.sampled_from([0, 0, 3, -6]),
            "frequency_penalty": st.sampled_from([0, 0, 1, -1]),
            "dry_multiplier": st.sampled_from([0, 3]),
            "dry_allowed_length": st.sampled_from([0, 2]),
            "dry_penalty_last_n": st.sampled_from([64, -1]),
            "ignore_eos": st.booleans(),
        }
    ),
)
def test_few_tokens_give_what_the_whole_row_would(
    vocabulary, seed, spread, share, shift, on_device, xtc, given
):
    random = np.random.default_rng(seed)
    row = random.normal(0, spread, SIZE).astype(np.float32)
    row[tiny.EOS] = 3 * spread
    allowed = random.random(SIZE) < share
    allowed[7] = True
    likely = np.argsort(-row)[:100]
    bias = dict.fromkeys(random.choice(likely, 10).tolist(), shift) if shift else {}
    options = request_options(given | {"logit_bias": bias, "xtc_probability": int(xtc)})
    prompt = [*random.choice(likely, 30).tolist(), *random.choice(SIZE, 30).tolist()]
    reply = [*random.choice(likely, random.choice([3, 150])).tolist(), *prompt[:4]]
    history = TokenHistory(prompt, 500, vocabulary)
    processor = LogitsProcessor(options, SIZE, Mask(allowed) if share < 1 else None, (), history)
    for token in reply:
        processor.accept(token)
    expected = whole_row(row, allowed, options, vocabulary, prompt, reply)
    ids, logits = processor.apply(on_a_gpu(row, lambda: row) if on_device else row, xtc)
    found = dict(zip(ids.tolist(), logits.tolist(), strict=True))
    if options["temperature"]:
        assert found == expected
    else:
        assert max(found, key=found.get) == max(expected, key=expected.get)


@pytest.mark.parametrize(
    "given",
    [
        {"presence_penalty": 1.5},
        {"repeat_penalty": 1.1, "repeat_last_n": -1},
        {"dry_multiplier": 0.8},
        {"typical_p": 0.5, "xtc_probability": 1, "ignore_eos": True},
    ],
    ids=str,
)
def test_a_long_reply_under_a_penalty_needs_no_whole_row(vocabulary, given):
    row = np.random.default_rng(0).normal(0, 2, SIZE).astype(np.float32)
    row[[50, 60]] = 20, 19
    processor = LogitsProcessor(
        request_options(given), SIZE, None, (), TokenHistory((), 2000, vocabulary)
    )
    for token in range(100, 1100):
        processor.accept(token)
    assert set(processor.apply(on_a_gpu(row, pytest.fail))[0].tolist()) <= {50, 60}


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(("allowed", "tests"), [(5, 1), (6, 65)])
def test_a_confident_model_needs_few_tests_and_no_whole_row(temperature, allowed, tests):
    row = np.random.default_rng(0).normal(0, 2, SIZE).astype(np.float32)
    row[[5, 6]] = 20, 15
    mask = Mask(np.arange(SIZE) == allowed)
    options = request_options({"temperature": temperature})
    processor = LogitsProcessor(options, SIZE, mask, (), TokenHistory())
    assert processor.apply(on_a_gpu(row, pytest.fail))[0].tolist() == [allowed]
    assert mask.asked == tests


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize("on_device", [False, True])
def test_logprobs_are_the_models_own(load, files, verify, on_device):
    with as_on_a_gpu() if on_device else pytest.MonkeyPatch.context():
        model = load(files["target"], files["good"])
    filtered = {"top_k": 5, "repeat_penalty": 1.3, "logit_bias": {70: 2}, "grammar": "root ::= .*"}
    reply = model.complete("Hi", logprobs=3, max_tokens=40, seed=1, verify=verify, **filtered)
    reply.text()
    assert reply.stats.accepted
    assert len(reply.logprobs) == reply.stats.tokens
    plain = load(files["target"])
    tokens = [entry.token for entry in reply.logprobs]
    prompt = plain.tokenize("Hi")
    rows = target_sequence(plain).feed([*prompt, *tokens[:-1]], len(tokens))
    for entry, row in zip(reply.logprobs, rows, strict=True):
        expected = row - math.log(np.exp(row.astype(float)).sum())
        assert entry.logprob == pytest.approx(expected[entry.token], abs=1e-3)
        assert [other.token for other in entry.top] == np.argsort(-row)[:3].tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(
            np.sort(expected)[:-4:-1], abs=1e-3
        )


def test_a_bias_forces_or_bans_a_token(model):
    (token,) = model.tokenize("q")
    assert model.chat("Hi", logit_bias={token: 100}, max_tokens=5).text() == "qqqqq"
    first = model.chat("Hi", temperature=0, max_tokens=1, logprobs=2)
    first.text()
    best, second = first.logprobs[0].top
    banned = model.chat(
        "Hi", temperature=0, max_tokens=1, logprobs=0, logit_bias={best.token: -100}
    )
    banned.text()
    assert [(entry.token, entry.top) for entry in banned.logprobs] == [(second.token, ())]
    with pytest.raises(localspec.OptionError, match="id 99999"):
        model.chat("Hi", logit_bias={99999: 1})


def test_minus_one_means_random_no_limit_and_all():
    options = request_options({"seed": -1, "max_tokens": -1, "top_k": -1})
    assert (options["seed"], options["max_tokens"], options["top_k"]) == (None, None, 0)
