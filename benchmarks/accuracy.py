"""The KL distance of quantised models from the F16 one, with our kernels and with ggml's.

The reference is F16 on ggml's kernels. Each position of each prompt counts once.
"""

import argparse
from pathlib import Path

import numpy as np

import localspec
from localspec.bench.prompts import OWN, read_prompts
from localspec.passes.context import MAX_ROWS
from tests.support.slots import target_slot


def log_probabilities(name: str, kernels: str, texts: list[str], limit: int) -> np.ndarray:
    rows = []
    with localspec.load(name, None, kernels=kernels) as model:
        slot = target_slot(model)
        for text in texts:
            tokens = model.tokenize(text)[:limit]
            slot.truncate(0)
            for start in range(0, len(tokens), MAX_ROWS):
                part = tokens[start : start + MAX_ROWS]
                logits = slot.feed(part, len(part))
                shifted = logits - logits.max(1, keepdims=True)
                rows.append(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
    return np.vstack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=Path, default=OWN)
    parser.add_argument("--tokens", type=int, default=120, help="of each prompt, at most")
    arguments = parser.parse_args()
    given = [prompt.text for prompt in read_prompts(arguments.prompts)], arguments.tokens
    truth = log_probabilities(arguments.reference, "off", *given)
    for name in arguments.models:
        ours, theirs = (
            (np.exp(truth) * (truth - log_probabilities(name, kernels, *given))).sum(1)
            for kernels in ("auto", "off")
        )
        margin = 1.96 * (ours - theirs).std() / len(ours) ** 0.5
        print(
            f"{name}, {len(ours)} positions: ours {ours.mean():.5f}, ggml's {theirs.mean():.5f},",
            f"difference {(ours - theirs).mean():+.5f} ± {margin:.5f}",
        )


if __name__ == "__main__":
    main()
