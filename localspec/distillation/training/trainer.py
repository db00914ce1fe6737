"""Trains a head on the target's distributions, and measures how often it is right."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from localspec.distillation.dataset import Part
from localspec.distillation.head_file import HeadFile, Ids
from localspec.distillation.training.batches import PackedBatch
from localspec.distillation.training.head import Eagle3, KVCache
from localspec.distillation.training.optimizer import Optimizer

_FROZEN = ("enc.output_norm.weight", "rope_freqs.weight")
# The softmax of a batch has so many of its likeliest tokens, and a sample of the others.
_LIKELIEST, _SAMPLED = 2048, 512
# A draft is checked against the target's likeliest tokens, so its distribution is sharpened.
_TEMPERATURE = 0.7
# A draft token counts only if those before it were right.
_DEPTH_WEIGHT = 0.7
# A new head meets each token several times. One that has been trained before must not forget.
_DROPOUT, _WEIGHT_DECAY, _BASE_RATE = 0.1, 0.001, 0.5


@dataclass(frozen=True)
class _Guesses:
    """The head's final states at one depth, with the target's `ids` and `logits` for each."""

    states: Tensor
    ids: Tensor
    logits: Tensor


class Trainer:
    """A head on a device. It drafts the tokens of these `rows` of its output matrix.

    `rows` has the commonest tokens first.
    """

    def __init__(
        self,
        file: HeadFile,
        rows: Ids,
        weights: Mapping[str, Tensor],
        optimizer_state: Mapping[str, Tensor],
        device: torch.device,
        bfloat16: bool,
    ) -> None:
        self._file, self._device = file, device
        self._precision = functools.partial(torch.autocast, device.type, torch.bfloat16, bfloat16)
        self.weights = {
            name: each.to(device).requires_grad_(name not in _FROZEN)
            for name, each in weights.items()
        }
        self.optimizer = Optimizer(
            self.weights, {n: t.to(device) for n, t in optimizer_state.items()}
        )
        self._head = Eagle3(file.config, self.weights)
        self._output = torch.from_numpy(file.output.rows(rows)).to(device)
        # The place of each token in the head's vocabulary, or -1.
        self._places = np.full(len(file.embeddings), -1)
        self._places[file.output_ids[rows]] = np.arange(len(rows))

    def train(self, batch: PackedBatch, depth: int, rate: float) -> float:
        """One step, over so many guesses in a row. Gives the loss."""
        with self._precision():
            all_guesses = list(self._guess(batch, depth, (Part.PROMPT, Part.REPLY)))
            chosen, bias = self._candidates(all_guesses[0])
            places = torch.full((len(self._output) + 1,), -1, device=self._device)
            places[chosen] = torch.arange(len(chosen), device=self._device)
            output, losses = self._output[chosen], []
            for guesses in all_guesses:
                own = functional.linear(guesses.states, output, bias).float().log_softmax(-1)
                at = places[guesses.ids]
                wanted = (guesses.logits / _TEMPERATURE).softmax(-1) * (at >= 0)
                losses.append(-(wanted * own.gather(1, at.clamp_min(0))).sum() / batch.left.size)
        loss = torch.stack([each * _DEPTH_WEIGHT**n for n, each in enumerate(losses)]).sum()
        if math.isfinite(value := loss.item()):
            torch.autograd.backward(loss)
            is_new = not self._file.weights
            self.optimizer.step(rate if is_new else rate * _BASE_RATE, _WEIGHT_DECAY * is_new)
        return value

    @torch.no_grad()
    def acceptance(self, batches: Iterable[PackedBatch]) -> float:
        """How often the first guess in a reply is the target's likeliest token."""
        right = tried = 0
        for batch in batches:
            with self._precision():
                [guesses] = self._guess(batch, 1, (Part.REPLY,))
                best = functional.linear(guesses.states, self._output).argmax(-1)
            right, tried = right + int((best == guesses.ids[:, 0]).sum()), tried + len(best)
        return right / max(tried, 1)

    def _guess(self, batch: PackedBatch, depth: int, parts: tuple[Part, ...]) -> Iterator[_Guesses]:
        """Drafts from every token at once, along the chat's own next tokens.

        As in drafting, a guess sees the cells of the chat up to its start, and then only the cells
        of its own earlier guesses, which hold the head's states and not the target's.
        """
        rows, length = batch.rows, batch.rows.shape[1]
        states = self._tensor(batch.states).float() * self._tensor(rows["scale"])[..., None]
        states = functional.dropout(
            states, _DROPOUT, torch.is_grad_enabled() and not self._file.weights
        )
        hidden, cache = self._head.encode(states), KVCache([], [])
        tokens, inverse = np.unique(rows["token"], return_inverse=True)
        table = self._tensor(self._file.embeddings.rows(tokens))
        positions = self._tensor(batch.positions)
        mask = torch.ones(1, length, length, dtype=torch.bool, device=self._device).tril()
        own_cell = torch.eye(length, dtype=torch.bool, device=self._device)[None]
        for ahead in range(1, depth + 1):
            embeddings = table[self._tensor(np.roll(inverse.reshape(rows.shape), -ahead, 1))]
            hidden = self._head.decode(embeddings, hidden, positions + ahead, cache, mask)
            mask, later = torch.cat([mask, own_cell], -1), np.roll(rows, -ahead, 1)
            counted = (batch.left >= ahead) & np.isin(later["part"], parts)
            yield _Guesses(
                self._head.final_state(hidden[self._tensor(counted)]),
                self._tensor(self._places[later["ids"][counted]]),
                self._tensor(later["logits"][counted]).float(),
            )

    def _candidates(self, guesses: _Guesses) -> tuple[Tensor, Tensor]:
        """The tokens of a batch's softmax. A bias lets each sampled one stand for many."""
        size = len(self._output)
        wanted = torch.zeros(size + 1, device=self._device)
        probabilities = guesses.logits.softmax(-1).flatten()
        wanted.index_add_(0, guesses.ids.flatten() % (size + 1), probabilities)
        usual = 10 / torch.arange(1, size + 1, device=self._device)
        order = (wanted[:size] + usual).argsort(descending=True)
        others = order[_LIKELIEST:]
        sampled = others[torch.randperm(len(others), device=self._device)[:_SAMPLED]]
        bias = torch.zeros(min(size, _LIKELIEST) + len(sampled), device=self._device)
        bias[_LIKELIEST:] = math.log(max(1, len(others) / _SAMPLED))
        return torch.cat([order[:_LIKELIEST], sampled]), bias

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._device)
