"""llama.cpp's EAGLE-3 graph in PyTorch. Its weights have the names of the GGUF file's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from localspec.distillation.head_file import HeadConfig


@dataclass
class KVCache:
    """The keys and values of earlier passes, each of shape (sequences, heads, cells, head size)."""

    keys: list[Tensor]
    values: list[Tensor]


class Eagle3:
    """A cell of the head pairs the hidden state of one token with the embedding of the next."""

    def __init__(self, config: HeadConfig, weights: dict[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        exponents = torch.arange(0, config.rope_size, 2) / config.rope_size
        frequencies = (config.rope_base**-exponents).to(weights["fc.weight"].device)
        self._frequencies = frequencies / weights.get("rope_freqs.weight", 1.0)

    def encode(self, states: Tensor) -> Tensor:
        """Maps the inputs of the target's three layers to a hidden state of the head's."""
        if self.config.norm_before_fc:
            states = self._norm("enc.output_norm", states)
        return self._linear("fc", states).float()

    def decode(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, cache: KVCache, mask: Tensor
    ) -> Tensor:
        """Adds cells to the cache, and gives their hidden states. `mask` is what each may see."""
        normed = self._norm("blk.0.attn_norm_2", hidden)
        both = torch.cat([self._norm("blk.0.attn_norm", embeddings), normed], -1)
        queries, keys, values = (
            self._linear(f"blk.0.attn_{part}", both)
            .view(*both.shape[:2], -1, self.config.head_size)
            .transpose(1, 2)
            for part in "qkv"
        )
        angles = positions[:, None, :, None] * self._frequencies
        cache.keys.append(_rotate(keys, angles))
        cache.values.append(values)
        attended = functional.scaled_dot_product_attention(
            _rotate(queries, angles),
            torch.cat(cache.keys, 2),
            torch.cat(cache.values, 2),
            mask[:, None],
            enable_gqa=self.config.kv_heads != self.config.heads,
        )
        hidden = normed if self.config.norm_before_residual else hidden
        hidden = hidden + self._linear("blk.0.attn_output", attended.transpose(1, 2).flatten(2))
        normed = self._norm("blk.0.ffn_norm", hidden)
        gate, up = (self._linear(f"blk.0.ffn_{part}", normed) for part in ("gate", "up"))
        return hidden + self._linear("blk.0.ffn_down", functional.silu(gate) * up)

    def final_state(self, hidden: Tensor) -> Tensor:
        """What the output matrix turns into logits."""
        return self._norm("output_norm", hidden)

    def _linear(self, name: str, values: Tensor) -> Tensor:
        return functional.linear(values, self.weights[f"{name}.weight"])

    def _norm(self, name: str, values: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        return functional.rms_norm(values, weight.shape, weight, self.config.epsilon)


def _rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """RoPE on neighbouring pairs of numbers, from the start of each head."""
    size = 2 * angles.shape[-1]
    even, odd = torch.unflatten(vectors[..., :size], -1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos().to(vectors.dtype), angles.sin().to(vectors.dtype)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return torch.cat([rotated, vectors[..., size:]], -1)
