"""This benchmark times forward passes by their number of tokens, against the machine's roofline.

The passes and the machine's limits are timed in turn, and each figure is a median. The roofline of
a pass is the longer of two times: reading its weights and KV cache once, and its multiply-adds.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal

import gguf

import localspec
from benchmarks.kernels.limits import Limits
from localspec.api.model import engine_of
from localspec.backend.interface import KVSequence
from localspec.generated import weights
from localspec.generated.weights import ModelShape
from localspec_registry.metadata.header import read_header
from tests.support.sequences import target_sequence

Kernels = Literal["auto", "off"]
BATCH_SIZES = (1, 2, 4, 8, 16)
# These have random weights. The mixture of experts has 8 of the 48 layers of Qwen3-30B-A3B.
RANDOM_MODELS = {
    "random:qwen3-4b": ModelShape("qwen3", 36, 2560, 9728, context=4096),
    "random:experts": ModelShape("qwen3moe", 8, 2048, 768, kv_heads=4, context=4096, experts=128),
}


def work_of(path: Path, context: int, n_tokens: int) -> tuple[float, float, bool]:
    """Returns a pass's bytes and multiply-adds, and whether it multiplies integers.

    Tokens are taken to be routed evenly among the experts.
    """
    header, tensors = read_header(path), gguf.GGUFReader(path).tensors

    def key(name: str, default: int = 0) -> int:
        return header.number(f"{header.text('general.architecture')}.{name}", default=default)

    used = key("expert_used_count") / key("expert_count", 1)
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    size = products = 0.0
    for tensor in tensors:
        if len(tensor.shape) > 1 and (tied or tensor.name != "token_embd.weight"):
            share = used if "_exps" in tensor.name else 1
            size += tensor.n_bytes * (1 - (1 - share) ** n_tokens)
            products += math.prod(map(int, tensor.shape)) * share * n_tokens
    head = key("attention.key_length", key("embedding_length") // key("attention.head_count"))
    size += 4 * context * head * key("attention.head_count_kv") * key("block_count")
    return size, products, max(tensors, key=lambda t: t.n_bytes).data.dtype.kind != "f"


def measure(name: str, n_past: int, rounds: int, limits: Limits, kinds: list[Kernels]) -> None:
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(localspec.load(name, None, kernels=kind)) for kind in kinds]
        path = engine_of(models[0]).plan.target.model.path
        work = {n_tokens: work_of(path, n_past, n_tokens) for n_tokens in BATCH_SIZES}
        sequences = {k: target_sequence(m) for k, m in zip(kinds, models, strict=True)}
        token_ids = models[0].tokenize(Path(os.__file__).read_text("utf-8"))
        seen = defaultdict[object, list[float]](list)

        def timed(sequence: KVSequence, start: int, end: int, outputs: int) -> float:
            sequence.truncate(start)
            began = time.perf_counter()
            sequence.feed(token_ids[start:end], outputs)
            return time.perf_counter() - began

        prefill = {kind: n_past / timed(sequences[kind], 0, n_past, 0) for kind in kinds}
        pattern = limits.best_pattern()
        for _ in range(rounds):
            seen["read"].append(limits.bandwidth(pattern))
            seen["multiply"].append(limits.multiply_rate(work[1][2]))
            for kind, sequence in sequences.items():
                # Untimed, or the first size would pay for waking threads and refilling caches.
                timed(sequence, n_past, n_past + 1, 1)
                for n_tokens in BATCH_SIZES:
                    seen[kind, n_tokens].append(
                        timed(sequence, n_past, n_past + n_tokens, n_tokens)
                    )
    median = {label: statistics.median(values) for label, values in seen.items()}
    print(f"{name} at {n_past} tokens: {median['read'] / 1e9:.1f} GB/s,", end=" ")
    print(f"{median['multiply'] / 1e9:.0f} G multiply-adds/s; batches of {BATCH_SIZES}")
    for kind in kinds:
        times = (f"{1000 * median[kind, n_tokens]:6.1f}" for n_tokens in BATCH_SIZES)
        print(f"  kernels {kind:4}", *times, f"ms; prefill {prefill[kind]:.0f} tokens/s")
    shares = []
    for n_tokens, (size, products, _) in work.items():
        roofline, bound = max(
            (size / median["read"], "memory"), (products / median["multiply"], "arithmetic")
        )
        shares.append(f"{roofline / median['auto', n_tokens]:.0%} of {bound}")
    print("  " + ", ".join(shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help=f"names, files, or {', '.join(RANDOM_MODELS)}")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ours-only", action="store_true")
    arguments = parser.parse_args()
    limits = Limits()
    kinds: list[Kernels] = ["auto"] if arguments.ours_only else ["auto", "off"]
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            if shape := RANDOM_MODELS.get(name):
                name = str(weights.write(Path(folder, f"{name.replace(':', '-')}.gguf"), shape))
            measure(name, arguments.context, arguments.rounds, limits, kinds)


if __name__ == "__main__":
    main()
