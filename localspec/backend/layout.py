"""Devices, the sizes of a model's layers, and which layers lie where."""

from dataclasses import dataclass

# What follows `blk.N.` in the names of a layer's routed experts.
EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"


@dataclass(frozen=True)
class Device:
    """`unified` memory is the host's own; a `remote` device belongs to a worker."""

    name: str
    description: str
    free: int
    total: int
    unified: bool = False
    remote: bool = False
    handle: int = 0


@dataclass(frozen=True)
class Footprint:
    """Bytes. `blocks` include their share of the cache, and `tied` is what `output` shares.

    `served` is the share of the matrices' bytes that our CPU kernels can take.
    """

    blocks: tuple[int, ...]
    output: int
    embeddings: int
    tied: int
    compute: int
    served: float = 0.0
    experts: tuple[int, ...] = ()

    @property
    def layers(self) -> tuple[int, ...]:
        """llama.cpp offloads from the end, and counts the output as a layer."""
        return (*self.blocks, self.output)

    @property
    def total(self) -> int:
        return sum(self.layers) + self.embeddings - self.tied + self.compute


@dataclass(frozen=True)
class Offload:
    """How many layers each device gets; the earlier device has the earlier layers.

    The experts of the first `cpu_experts` layers stay on the CPU, wherever the rest of those lies.
    """

    shares: tuple[tuple[Device, int], ...] = ()
    cpu_experts: int = 0

    @property
    def layers(self) -> int:
        return sum(layers for _, layers in self.shares)

    def describe(self, footprint: Footprint) -> str:
        count = len(footprint.layers)
        shares = [(device.name, layers) for device, layers in self.shares]
        shares += [("CPU", count - self.layers)] if self.layers < count else []
        text = " + ".join(f"{name} {n}/{count}" if n < count else name for name, n in shares)
        if self.cpu_experts:
            text += f", experts of {self.cpu_experts}/{count - 1} layers on the CPU"
        return text
