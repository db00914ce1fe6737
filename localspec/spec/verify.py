"""Samples the target's next tokens from the logits of a draft tree, by one of two rules."""

from collections.abc import Callable

from localspec.backend.interface import Outputs, Row, SeqBatch
from localspec.sampling.sampler import Sampler
from localspec.spec.draft_tree import DraftTree
from localspec.spec.proposers.base import VerifyResult
from localspec.spec.tree import Node

Rule = Callable[[Node, Row, Sampler], int]


def match(node: Node, logits: Row, sampler: Sampler) -> int:
    """An ordinary sample of the target, which no draft token can influence."""
    return sampler.draw(logits)


def rejection(node: Node, logits: Row, sampler: Sampler) -> int:
    """Accepts a draft token x from q with probability min(1, p(x) / q(x)), or draws from p - q.

    This is exact only if x was drawn from q, and was put in the chain whatever it turned out to be.
    """
    p = sampler.distribution(logits)
    draft = next(iter(node.children.values()), None)
    if draft is None:
        return sampler.pick(p)
    q = draft.distribution or {draft.token: 1.0}
    if sampler.random.random() * q[draft.token] < p.get(draft.token, 0.0):
        return draft.token
    excess = {token: p[token] - q.get(token, 0.0) for token in p if p[token] > q.get(token, 0.0)}
    return sampler.pick(excess or p)


RULES: dict[str, Rule] = {"match": match, "rejection": rejection}


def verify(tree: DraftTree, batch: SeqBatch, logits: Outputs) -> VerifyResult:
    """Follows the target's own tokens down the tree, for as long as they were drafted."""
    nodes, sampler, ends = tree.chosen, tree.request.sampler, tree.end_tokens
    # The walk must enter neither padding nor an end token, so those get an id that no token has.
    drafted = [node.token if node.path and node.token not in ends else -1 for node in nodes]
    if walked := sampler.walk_tree(logits, drafted, batch.parents):
        return VerifyResult(nodes, logits, *walked)
    # Grammars, penalties, log-probabilities and the rejection rule need Python at each token.
    rule, path, tokens = RULES[tree.request.options["verify"]], [0], list[int]()
    index_of = {edge: index for index, edge in enumerate(zip(batch.parents, drafted, strict=True))}
    while True:
        tokens.append(rule(nodes[path[-1]], logits[path[-1]], sampler))
        sampler.accept(tokens[-1])
        if (child := index_of.get((path[-1], tokens[-1]))) is None:
            return VerifyResult(nodes, logits, path, tokens)
        path.append(child)


def sample(sampler: Sampler, rule: str, logits: Row) -> int:
    """Samples a token for which nothing was drafted, such as a reply's first."""
    token = RULES[rule](Node(0), logits, sampler)
    sampler.accept(token)
    return token
