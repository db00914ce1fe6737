"""Both rules give the target's distribution over whole sequences."""

import collections
import math

import numpy as np
import pytest

from localspec.spec import verify as verification
from tests.support.marks import slow_except
from tests.support.sequences import target_sequence

PROMPT, LENGTH, TOP_K, TEMPERATURE, SAMPLES = "abab", 4, 3, 1.5, 1500


def true_distribution(model):
    """Worked out from the logits, with none of the sampler's code."""
    context, prompt = target_sequence(model), model.tokenize(PROMPT)
    sequences = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for sequence, chance in sequences.items():
            context.truncate(0)
            logits = context.feed([*prompt, *sequence])[0].astype(float)
            best = np.argsort(-logits)[:TOP_K]
            weights = np.exp(logits[best] / TEMPERATURE)
            for token, share in zip(best.tolist(), weights / weights.sum(), strict=True):
                longer[(*sequence, token)] = chance * share
        sequences = longer
    return sequences


def deviation(model, **options):
    """Pearson's statistic as a standard normal score (Wilson and Hilferty)."""
    truth, counts = true_distribution(model), collections.Counter()
    accepted = drafted = 0
    sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": 1, "min_p": 0}
    for seed in range(SAMPLES):
        reply = model.complete(PROMPT, seed=seed, max_tokens=LENGTH, **sampling, **options)
        reply.text()
        counts[tuple(reply.tokens)] += 1
        accepted, drafted = accepted + reply.stats.accepted, drafted + reply.stats.drafted
    assert SAMPLES / 4 < accepted < drafted
    assert counts.keys() <= truth.keys()
    rare = [sequence for sequence in truth if truth[sequence] * SAMPLES < 5]
    cells = [[sequence] for sequence in truth if sequence not in rare] + ([rare] if rare else [])
    statistic = 0.0
    for cell in cells:
        expected = SAMPLES * sum(truth[sequence] for sequence in cell)
        statistic += (sum(counts[sequence] for sequence in cell) - expected) ** 2 / expected
    variance = 2 / (9 * (len(cells) - 1))
    return ((statistic / (len(cells) - 1)) ** (1 / 3) - 1 + variance) / math.sqrt(variance)


class Likeliest:
    """Like lookup, it drafts outright, with no distribution to draw from."""

    def __init__(self, truth):
        self.ranked = sorted(truth, key=truth.get, reverse=True)

    def propose(self, tokens, limit):
        written = tuple(tokens[len(PROMPT) :])
        return next(each[len(written) :] for each in self.ranked if each[: len(written)] == written)


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize("speculation", slow_except([2, "auto", "lookup"], "auto"))
def test_the_rules_are_lossless(load, files, verify, speculation):
    own = [Likeliest(true_distribution(load(files["target"])))] if speculation == "lookup" else []
    model = load(files["target"], files["good"], drafters=own)
    assert deviation(model, verify=verify, speculation=speculation) < 3.5


@pytest.mark.slow
def test_a_biased_verifier_fails_the_same_test(load, files, monkeypatch):
    def forgets_the_residual(node, logits, sampler):
        p = sampler.distribution(logits)
        for drafted in node.children.values():
            if sampler.random.random() * drafted.distribution[drafted.token] < p.get(
                drafted.token, 0
            ):
                return drafted.token
        return sampler.pick(p)

    monkeypatch.setitem(verification.RULES, "rejection", forgets_the_residual)
    assert deviation(load(files["target"], files["good"]), verify="rejection", speculation=2) > 3.5
