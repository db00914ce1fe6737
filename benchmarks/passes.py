"""What a pass costs by its rows, with our kernels and without, beside the machine's limits.

Passes and limits are timed in turn, and each figure is a median. A pass's floor is the longer of
reading its matrices and the cache once, and doing its matrices' multiply-adds.
"""

import argparse
import contextlib
import math
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import gguf

import localspec
from benchmarks.limits import Limits
from localspec.api.model import engine_of
from localspec_registry.metadata.header import read_header
from tests.support.slots import target_slot

ROWS = (1, 2, 4, 8, 16)


def work_of(path: Path, context: int, rows: int) -> tuple[float, float, bool]:
    """Bytes, multiply-adds, and whether they are of integers. Routing is taken to be even."""
    header, tensors = read_header(path), gguf.GGUFReader(path).tensors

    def key(name: str, default: int = 0) -> int:
        return header.number(f"{header.text('general.architecture')}.{name}", default=default)

    used = key("expert_used_count") / key("expert_count", 1)
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    size = products = 0.0
    for tensor in tensors:
        if len(tensor.shape) > 1 and (tied or tensor.name != "token_embd.weight"):
            share = used if "_exps" in tensor.name else 1
            size += tensor.n_bytes * (1 - (1 - share) ** rows)
            products += math.prod(map(int, tensor.shape)) * share * rows
    head = key("attention.key_length", key("embedding_length") // key("attention.head_count"))
    size += 4 * context * head * key("attention.head_count_kv") * key("block_count")
    return size, products, max(tensors, key=lambda t: t.n_bytes).data.dtype.kind != "f"


def measure(name: str, held: int, rounds: int, limits: Limits, kinds: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(localspec.load(name, None, kernels=kind)) for kind in kinds]
        path = engine_of(models[0]).plan.target.model.path
        work = {rows: work_of(path, held, rows) for rows in ROWS}
        contexts = {k: target_slot(m) for k, m in zip(kinds, models, strict=True)}
        text, seen = models[0].tokenize(Path(os.__file__).read_text()), defaultdict(list)

        def timed(context, start: int, end: int, outputs: int) -> float:
            context.truncate(start)
            began = time.perf_counter()
            context.feed(text[start:end], outputs)
            return time.perf_counter() - began

        prompt = {kind: held / timed(context, 0, held, 0) for kind, context in contexts.items()}
        way = limits.best_way()
        for _ in range(rounds):
            seen["read"].append(limits.reading(way))
            seen["multiply"].append(limits.multiplying(work[1][2]))
            for kind, context in contexts.items():
                for rows in ROWS:
                    seen[kind, rows].append(timed(context, held, held + rows, rows))
    median = {label: statistics.median(values) for label, values in seen.items()}
    print(f"{name} at {held} tokens: {median['read'] / 1e9:.1f} GB/s,", end=" ")
    print(f"{median['multiply'] / 1e9:.0f} G multiply-adds/s; rows {ROWS}")
    for kind in kinds:
        times = (f"{1000 * median[kind, rows]:6.1f}" for rows in ROWS)
        print(f"  kernels {kind:4}", *times, f"ms; prompt {prompt[kind]:.0f} tokens/s")
    shares = []
    for rows, (size, products, _) in work.items():
        floor, bound = max(
            (size / median["read"], "memory"), (products / median["multiply"], "sums")
        )
        shares.append(f"{floor / median['auto', rows]:.0%} of {bound}")
    print("  " + ", ".join(shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ours-only", action="store_true")
    arguments = parser.parse_args()
    limits, kinds = Limits(), ["auto"] if arguments.ours_only else ["auto", "off"]
    for name in arguments.models:
        measure(name, arguments.context, arguments.rounds, limits, kinds)


if __name__ == "__main__":
    main()
