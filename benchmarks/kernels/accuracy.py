"""This benchmark gives the KL divergence of quantised models from F16, on both sets of kernels.

The reference is the F16 model on ggml's kernels, and each position of its replies counts once.
Positions in the prompt do not count: no token is sampled there, and the first is an attention sink,
which is so far off in a quantised model that it would outweigh all the others.
"""

import argparse
from pathlib import Path
from typing import Literal

import numpy as np

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from localspec.text.input.messages import messages_of
from tests.support.sequences import logits_along, target_sequence

Chat = tuple[list[int], list[int]]


def greedy_chats(name: str, prompts: list[BenchPrompt], limit: int) -> list[Chat]:
    """Returns each prompt's tokens, with those of this model's greedy reply."""
    chats = []
    with localspec.load(name) as model:
        for prompt in prompts:
            encoded = engine_of(model).prompts.chat(messages_of(prompt.text, None), None)
            reply = model.chat(prompt.text, temperature=0, max_tokens=limit)
            reply.text()
            chats.append((encoded.tokens, reply.tokens))
    return chats


def log_probabilities(name: str, kernels: Literal["auto", "off"], chats: list[Chat]) -> np.ndarray:
    rows = []
    with localspec.load(name, None, kernels=kernels) as model:
        sequence = target_sequence(model)
        for prompt, reply in chats:
            sequence.truncate(0)
            for logits in logits_along(sequence, prompt, reply):
                shifted = logits - logits.max(1, keepdims=True)
                rows.append(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
    return np.vstack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens of each reply")
    arguments = parser.parse_args()
    chats = greedy_chats(arguments.reference, read_prompts(arguments.prompts), arguments.tokens)
    truth = log_probabilities(arguments.reference, "off", chats)
    for name in arguments.models:
        ours, theirs = (
            (np.exp(truth) * (truth - log_probabilities(name, kernels, chats))).sum(1)
            for kernels in ("auto", "off")
        )
        margin = 1.96 * (ours - theirs).std() / len(ours) ** 0.5
        print(
            f"{name}, {len(ours)} positions: ours {ours.mean():.5f}, ggml's {theirs.mean():.5f},",
            f"difference {(ours - theirs).mean():+.5f} ± {margin:.5f}",
        )


if __name__ == "__main__":
    main()
