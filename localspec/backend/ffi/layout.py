"""Values that describe devices, a model's memory, and which layers are on which device."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

# What follows `blk.N.` in the names of a layer's routed experts.
EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
# llama.cpp takes any count beyond a model's own for all of its layers.
ALL_LAYERS = 999
VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


@dataclass(frozen=True)
class Device:
    """A ggml device, with its memory in bytes.

    `unified` memory is shared with the host, and a `remote` device belongs to an RPC worker. A
    `metal` device subtracts only this process's buffers from `free`, and not other programs'.
    """

    name: str
    description: str
    free: int
    total: int
    unified: bool = False
    remote: bool = False
    handle: int = 0
    metal: bool = False


@dataclass(frozen=True)
class KVCacheConfig:
    """The size, in tokens, and the type of a KV cache.

    If `windowed`, sliding-window layers keep only about their windows.
    """

    size: int
    kv_type: str = "f16"
    windowed: bool = False


@dataclass(frozen=True)
class RollbackSpec:
    """The states that a context needs in order to undo draft tokens.

    It has `spare` sequence ids, and with `snapshots` a state for each token that it can undo.
    """

    snapshots: bool
    spare: int


@dataclass(frozen=True)
class RecurrentStates:
    """The states of a context's recurrent layers, for `sequences` replies at once.

    Each takes `size` bytes, and adds `compute` bytes to the compute buffers. A model that is wholly
    `on_our_kernels` undoes tokens as `our_rollback` says, and any other as `ggml_rollback` says.
    """

    size: float
    compute: float
    sequences: int
    rollback_tokens: int
    on_our_kernels: bool
    our_rollback: RollbackSpec
    ggml_rollback: RollbackSpec

    @property
    def rollback(self) -> RollbackSpec:
        return self.our_rollback if self.on_our_kernels else self.ggml_rollback

    @property
    def count(self) -> int:
        snapshots = self.rollback_tokens if self.rollback.snapshots else 0
        return (self.sequences + self.rollback.spare) * (1 + snapshots)


@dataclass(frozen=True)
class KVCacheSpec:
    """A model's memory needs beside its weights, for a KV cache of any size and type.

    Each token takes `values` numbers of the cache. `window_values` of them are in sliding-window
    layers, which need only `window_cells` tokens. The `compute` buffers are in bytes, and grow by
    `compute_per_token`. A recurrent or hybrid model also has `states`.
    """

    values: float
    compute: float
    compute_per_token: float = 0.0
    states: RecurrentStates | None = None
    window_values: float = 0.0
    window_cells: int = 0
    quantisable: bool = False


@dataclass(frozen=True)
class MemoryEstimate:
    """An estimate of a model's memory, in bytes, with the KV cache `cache`.

    `blocks` has each transformer block's weights. `experts` has the part of each that is routed
    experts, of which a token reads the share `expert_share`. `tied` is what `output` shares with
    `embeddings`. `largest_matrix` is the largest tensor of any block.

    `kernel_share` is the share of the matrices that our CPU kernels can take. A `long_rope` model
    uses other RoPE factors in a longer context. A draft `head` is placed with the output layer, and
    its cache has the target's size and type. `attention_layers` is 0 if it is unknown. `grid_share`
    is the share of the blocks' bytes whose format looks its values up in a grid, as IQ2_S does.
    """

    blocks: tuple[int, ...]
    experts: tuple[int, ...]
    expert_share: float
    output: int
    embeddings: int
    tied: int
    kv_spec: KVCacheSpec
    cache: KVCacheConfig
    kernel_share: float = 0.0
    long_rope: bool = False
    head: "MemoryEstimate | None" = None
    largest_matrix: int = 0
    attention_layers: int = 0
    grid_share: float = 0.0

    @property
    def cache_bytes(self) -> int:
        kv_spec, cells = self.kv_spec, padded(self.cache.size)
        saved_cells = max(0, cells - kv_spec.window_cells) if self.cache.windowed else 0
        values = kv_spec.values * cells - kv_spec.window_values * saved_cells
        return int(values * VALUE_BYTES[self.cache.kv_type]) + self.state_bytes

    @property
    def state_bytes(self) -> int:
        """The part of `cache_bytes` that is recurrent states."""
        return int(states.size * states.count) if (states := self.kv_spec.states) else 0

    @property
    def compute(self) -> int:
        kv_spec = self.kv_spec
        for_states = kv_spec.states.compute * kv_spec.states.count if kv_spec.states else 0
        return int(kv_spec.compute + kv_spec.compute_per_token * self.cache.size + for_states)

    def with_states(self, sequences: int, rollback_tokens: int) -> "MemoryEstimate":
        """The estimate for another number of recurrent states, if the model has any."""
        return self._changing_states(sequences=sequences, rollback_tokens=rollback_tokens)

    def with_rollback(self, on_our_kernels: bool) -> "MemoryEstimate":
        """The estimate for a model that runs wholly on our kernels, or for one that does not."""
        return self._changing_states(on_our_kernels=on_our_kernels)

    def copied_for_prefill(self, whole_layers_on_cpu: bool) -> int:
        """The bytes that a GPU needs to prefill the CPU's layers: a matrix and a layer's cache."""
        values = (
            self.kv_spec.values
            * padded(self.cache.size)
            / (self.attention_layers or len(self.blocks))
        )
        cached = int(values * VALUE_BYTES[self.cache.kv_type]) if whole_layers_on_cpu else 0
        return self.largest_matrix + cached

    @property
    def cached_head(self) -> "MemoryEstimate | None":
        cache = KVCacheConfig(self.cache.size, self.cache.kv_type)
        return self.head and dataclasses.replace(self.head, cache=cache)

    @property
    def head_bytes(self) -> int:
        return head.total if (head := self.cached_head) else 0

    @functools.cached_property
    def layers(self) -> tuple[int, ...]:
        """Each layer's bytes, with its cache. llama.cpp counts the output as the last layer."""
        share = self.cache_bytes // len(self.blocks)
        head = self.head_bytes - self._head_on_host
        return (*(block + share for block in self.blocks), self.output + head)

    @property
    def total(self) -> int:
        return sum(self.layers) + self.embeddings - self.tied + self.compute + self._head_on_host

    def _changing_states(self, **changes: Any) -> "MemoryEstimate":
        states = self.kv_spec.states and dataclasses.replace(self.kv_spec.states, **changes)
        return dataclasses.replace(self, kv_spec=dataclasses.replace(self.kv_spec, states=states))

    @property
    def _head_on_host(self) -> int:
        return self.head.embeddings - self.head.tied if self.head else 0


@dataclass(frozen=True)
class Offload:
    """An assignment of a model's last layers to devices, in order.

    The experts of the first `cpu_experts` layers stay on the CPU, wherever the rest of those layers
    is.
    """

    shares: tuple[tuple[Device, int], ...] = ()
    cpu_experts: int = 0

    @property
    def layers(self) -> int:
        return sum(layers for _, layers in self.shares)

    def spans(self, estimate: MemoryEstimate) -> dict[Device | None, slice]:
        """The layers of each device, and under None those of the CPU."""
        start = len(estimate.layers) - self.layers
        spans: dict[Device | None, slice] = {None: slice(0, start)}
        for device, count in self.shares:
            spans[device] = slice(start, start + count)
            start += count
        return spans

    def describe(self, estimate: MemoryEstimate) -> str:
        count = len(estimate.layers)
        shares = [(device.name, layers) for device, layers in self.shares]
        if self.layers < count:
            shares.append(("CPU", count - self.layers))
        text = " + ".join(f"{name} {n}/{count}" if n < count else name for name, n in shares)
        if self.cpu_experts:
            text += f", experts of {self.cpu_experts}/{count - 1} layers on the CPU"
        return text


def padded(cells: int) -> int:
    """Rounds up to a multiple of 256 cells, as llama.cpp does with a KV cache's size."""
    return (cells + 255) // 256 * 256
