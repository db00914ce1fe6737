"""This benchmark counts how often a draft or a head is right, at each depth of a fixed chain.

It times nothing, so it can run on busy cores.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import localspec
from benchmarks.common import generated
from localspec.api.model import engine_of
from localspec.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from localspec.spec.draft_tree import DraftTree
from localspec.spec.proposers.base import VerifyResult

Step = list[tuple[float, bool]]
"""A step's guesses up to the first wrong one: the probability of each, and whether it was right."""


def decode(
    model: localspec.Model, prompts: list[BenchPrompt], length: int, max_tokens: int
) -> list[Step]:
    """Returns the steps that the end of their reply did not limit."""
    steps: list[Step] = []
    controller = engine_of(model).spec_controller
    accept = controller.accept

    def record(tree: DraftTree, result: VerifyResult) -> None:
        if len(result.nodes) > 1 and tree.request.num_remaining > length:
            pairs = zip(result.nodes[1:], result.tokens, strict=False)
            steps.append([(node.accept_prob, node.token == token) for node, token in pairs])
        accept(tree, result)

    with mock.patch.object(controller, "accept", record):
        for prompt in prompts:
            model.chat(prompt.text, temperature=0, speculation=length, max_tokens=max_tokens).text()
    return steps


def print_report(steps: list[Step]) -> None:
    print("| Depth | Guesses | Right |\n|--:|--:|--:|")
    for depth in range(max(map(len, steps))):
        hits = [step[depth][1] for step in steps if depth < len(step)]
        print(f"| {depth + 1} | {len(hits)} | {np.mean(hits):.0%} |")
    right, wrong = ([p for step in steps for p, hit in step if hit == b] for b in (True, False))
    print(f"\nTokens a step: {1 + len(right) / len(steps):.2f}")
    if right and wrong:
        share = np.greater.outer(right, wrong).mean()
        print(f"A right guess is surer than a wrong one in {share:.0%} of the pairs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a name, a file, or one of {', '.join(generated.PAIRS)}")
    parser.add_argument("--draft", default="auto", help="a draft model or a head")
    parser.add_argument("--speculation", type=int, default=5, help="the length of the chain")
    parser.add_argument("--kernels", choices=["auto", "off"], default="auto")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--prompts", type=Path, default=BUILT_IN, help="in Spec-Bench's format")
    generated.add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, draft, prompts = arguments.model, arguments.draft, read_prompts(arguments.prompts)
        if target in generated.PAIRS:
            target, draft = generated.pair_of(arguments, Path(folder))
            prompts = generated.prompts(8)
        with localspec.load(target, draft or "built-in", kernels=arguments.kernels) as model:
            steps = decode(model, prompts, arguments.speculation, arguments.max_tokens)
    if not steps:
        sys.exit("Nothing was drafted. Name a --draft, or ask for more tokens.")
    print_report(steps)


if __name__ == "__main__":
    try:
        main()
    except localspec.LocalspecError as error:
        sys.exit(str(error))
