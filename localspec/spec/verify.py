"""Turns a tree's logits into the target's next tokens, by one of two rules."""

from collections.abc import Callable, Collection, Sequence

from localspec.backend.interface import Outputs, Row
from localspec.sampling.request import Request
from localspec.sampling.sampler import Sampler
from localspec.spec.proposers.base import VerifyResult
from localspec.spec.tree import Node

Rule = Callable[[Node, Row, Sampler], int]


def match(node: Node, logits: Row, sampler: Sampler) -> int:
    """An ordinary sample of the target, which no guess can influence."""
    return sampler.draw(logits)


def rejection(node: Node, logits: Row, sampler: Sampler) -> int:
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


def verify(
    request: Request, rows: Sequence[Node], logits: Outputs, ends: Collection[int]
) -> VerifyResult:
    """Follows the target's own tokens down the tree for as long as a row has guessed them."""
    rule = RULES[request.options["verify"]]
    tokens, kept = list[int](), [0]
    while True:
        node = rows[kept[-1]]
        tokens.append(token := rule(node, logits[kept[-1]], request.sampler))
        request.sampler.accept(token)
        child = node.children.get(token)
        if token in ends or child is None or child not in rows:
            return VerifyResult(rows, logits, kept, tokens)
        kept.append(rows.index(child))
