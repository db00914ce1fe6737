"""Keeps the logits that a target computes while it replies."""

from collections.abc import Sequence

import numpy as np

from localspec.backend.interface import Logits, ModelContext, Outputs, SeqBatch


class LogitsRecorder:
    """`logits` has the row that followed each text. `branched` tells of a tree with a branch."""

    def __init__(self, context: ModelContext) -> None:
        self.logits: dict[tuple[int, ...], Logits] = {}
        self.branched = False
        self._run = context.run
        context.run = self.run  # type: ignore[method-assign]

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        texts = [_texts(part) for part in parts]
        results = self._run(parts)
        for part, own, rows in zip(parts, texts, results, strict=True):
            self.branched |= len(set(part.parents)) < len(part.parents)
            for text, row in zip(own[len(own) - len(rows) :], rows, strict=True):
                self.logits[text] = np.array(row, np.float32)
        return results

    def take(self, prompt: Sequence[int], reply: Sequence[int]) -> Logits:
        """The row from which each token was chosen. It forgets all that it has seen."""
        rows = [self.logits[(*prompt, *reply[:length])] for length in range(len(reply))]
        self.logits.clear()
        return np.stack(rows)


def _texts(part: SeqBatch) -> list[tuple[int, ...]]:
    """The text that ends with each row."""
    texts = [(*part.slot.tokens, part.tokens[0])]
    for row in range(1, len(part)):
        texts.append((*texts[part.parents[row] if part.parents else row - 1], part.tokens[row]))
    return texts
