"""The two rules that turn a verified row into the target's next token."""

from collections.abc import Callable

from localspec.decoding.context import Logits
from localspec.decoding.sampler import Sampler
from localspec.decoding.tree import Node

Rule = Callable[[Node, Logits, Sampler], int]


def match(node: Node, logits: Logits, sampler: Sampler) -> int:
    """An ordinary sample of the target, which no guess can influence."""
    return sampler.draw(logits)


def rejection(node: Node, logits: Logits, sampler: Sampler) -> int:
    """Keeps a guess x from q with probability min(1, p(x) / q(x)), else draws from p - q.

    Exact only if x was drawn from q, and was put in the chain whatever it turned out to be.
    """
    p = sampler.distribution(logits)
    guess = next(iter(node.children.values()), None)
    if guess is None:
        return sampler.pick(p)
    q = guess.proposal or {guess.token: 1.0}
    if sampler.random.random() * q[guess.token] < p.get(guess.token, 0.0):
        return guess.token
    excess = {token: p[token] - q.get(token, 0.0) for token in p if p[token] > q.get(token, 0.0)}
    return sampler.pick(excess or p)


RULES: dict[str, Rule] = {"match": match, "rejection": rejection}
