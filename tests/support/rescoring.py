"""Checks greedy output where rounding rules out comparing texts."""

from benchmarks.recording import score
from localspec.model import engine_of


def worst_shortfall(model, prompt, reply):
    """How far any output token's logit lies below the best, in a re-scoring with no draft."""
    context = engine_of(model).decoder.target
    context.recover()
    context.truncate(0)
    return max(
        logits[0] - logits[ids.index(token)]
        for token, (ids, logits) in zip(reply, score(context, prompt, reply), strict=True)
    )
