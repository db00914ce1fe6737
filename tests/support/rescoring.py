"""Checks greedy output where rounding rules out comparing texts."""

from benchmarks.recording import score
from tests.support.slots import target_slot


def worst_shortfall(model, prompt, reply):
    """How far any output token's logit lies below the best, in a re-scoring with no draft."""
    return max(
        logits[0] - logits[ids.index(token)]
        for token, (ids, logits) in zip(
            reply, score(target_slot(model), prompt, reply), strict=True
        )
    )
