"""Muon for the matrices, and Adam for the norms.

PyTorch's own Muon computes in bfloat16, which many processors lack.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

# At the full rate, a step moves each weight by about these shares of a usual one.
_MATRIX_RATE, _NORM_RATE = 0.008, 0.01
_MOMENTUM, _VARIANCE_DECAY = 0.9, 0.98
# Orthogonalising a whole matrix would cost as much as a batch does, so it is done in blocks.
_BLOCK_ROWS = 64
# The quintic iteration of Jordan et al., "Muon: An optimizer for hidden layers" (2024).
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


class Optimizer:
    """It changes the weights that need a gradient. `state` is all that it must keep."""

    def __init__(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        self._weights = {name: each for name, each in weights.items() if each.requires_grad}
        self.state = dict(state)

    @torch.no_grad()
    def step(self, rate: float, weight_decay: float) -> None:
        for name, weight in self._weights.items():
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            momentum = self._kept(f"momentum.{name}", weight).lerp_(gradient, 1 - _MOMENTUM)
            if weight.ndim == 2:
                direction = _orthogonalised(gradient.lerp_(momentum, _MOMENTUM))
                weight.mul_(1 - rate * weight_decay).sub_(direction, alpha=rate * _MATRIX_RATE)
            else:
                variance = self._kept(f"variance.{name}", weight)
                variance.lerp_(gradient.square(), 1 - _VARIANCE_DECAY)
                size = rate * _NORM_RATE * (weight.abs() + weight.abs().median()) / 2
                weight.sub_(size * momentum / (variance.sqrt() + 1e-12))

    def _kept(self, name: str, like: Tensor) -> Tensor:
        if name not in self.state:
            self.state[name] = torch.zeros_like(like)
        return self.state[name]


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Each block's singular values become about 1, and so does the length of each row."""
    blocks = torch.unflatten(matrix, 0, (-1, math.gcd(len(matrix), _BLOCK_ROWS)))
    blocks = blocks / (torch.linalg.matrix_norm(blocks, keepdim=True) + 1e-12)
    first, third, fifth = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = blocks @ blocks.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth)
        blocks = torch.baddbmm(blocks, polynomial, blocks, beta=first)
    return blocks.flatten(0, 1)
