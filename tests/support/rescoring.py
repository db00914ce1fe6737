"""Checks greedy output where rounding rules out comparing texts."""

from localspec.backend.step.logits import top
from tests.support.sequences import logits_along, target_sequence


def score(sequence, prompt, reply):
    """The best ids and logits for each token of the reply."""
    best = (top(row, 16) for part in logits_along(sequence, prompt, reply[:-1]) for row in part)
    return [(ids.tolist(), logits.round(3).tolist()) for ids, logits in best]


def worst_shortfall(model, prompt, reply):
    """How far any output token's logit lies below the best, in a re-scoring with no draft."""
    rows = zip(reply, score(target_sequence(model), prompt, reply), strict=True)
    return max(logits[0] - logits[ids.index(token)] for token, (ids, logits) in rows)
