"""The recorder keeps the logits that a target model computes while it generates."""

from collections.abc import Sequence

import numpy as np

from localspec.backend.interface import Logits, ModelContext, Outputs, SeqBatch


class LogitsRecorder:
    """A LogitsRecorder wraps a context's `run`, and keeps the logits after each token sequence.

    `branched` says whether any draft tree has had a branch.
    """

    def __init__(self, context: ModelContext) -> None:
        self.logits: dict[tuple[int, ...], Logits] = {}
        self.branched = False
        self._run = context.run
        context.run = self.run  # type: ignore[method-assign]

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        prefixes = [_prefixes(part) for part in parts]
        results = self._run(parts)
        for part, own, rows in zip(parts, prefixes, results, strict=True):
            self.branched |= len(set(part.parents)) < len(part.parents)
            for prefix, row in zip(own[len(own) - len(rows) :], rows, strict=True):
                self.logits[prefix] = np.array(row, np.float32)
        return results

    def take(self, prompt: Sequence[int], reply: Sequence[int]) -> Logits:
        """Returns the logits from which each token was sampled, and clears the record."""
        rows = [self.logits[(*prompt, *reply[:length])] for length in range(len(reply))]
        self.logits.clear()
        return np.stack(rows)


def _prefixes(part: SeqBatch) -> list[tuple[int, ...]]:
    """Returns the whole sequence that ends at each token of the batch."""
    prefixes = [(*part.sequence.tokens, part.tokens[0])]
    for index in range(1, len(part)):
        parent = part.parents[index] if part.parents else index - 1
        prefixes.append((*prefixes[parent], part.tokens[index]))
    return prefixes
