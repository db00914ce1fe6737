"""This benchmark gives the KL divergence of quantised models from F16, on both sets of kernels.

The reference is the F16 model on ggml's kernels, and each position of its replies counts once.
Positions in the prompt do not count: no token is sampled there, and the first is an attention sink,
which is so far off in a quantised model that it would outweigh all the others.

In place of a model, a format's name stands for the reference with some matrices in that format:
those of its layers whose width is a multiple of 256, which suits every format. A small format
loses so much that it hides what the kernels lose. So a second line gives the divergence from
those same quantised weights, multiplied as floats.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import localspec
from benchmarks.kernels.weight_types import TYPES
from localspec.api.model import engine_of
from localspec.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from localspec.generated.file import Quantised
from localspec.generated.weights import quantised
from localspec.text.input.messages import messages_of
from tests.support.kernels.driver import Tensor
from tests.support.sequences import logits_along, target_sequence

Chat = tuple[list[int], list[int]]


def greedy_chats(name: str, prompts: list[BenchPrompt], limit: int) -> list[Chat]:
    """Returns each prompt's tokens, with those of this model's greedy reply."""
    chats = []
    with localspec.load(name) as model:
        for prompt in prompts:
            encoded = engine_of(model).prompts.chat(messages_of(prompt.text, None), None)
            reply = model.chat(prompt.text, temperature=0, max_tokens=limit)
            reply.text()
            chats.append((encoded.tokens, reply.tokens))
    return chats


def log_probabilities(name: str, kernels: Literal["auto", "off"], chats: list[Chat]) -> np.ndarray:
    rows = []
    with localspec.load(name, None, kernels=kernels) as model:
        sequence = target_sequence(model)
        for prompt, reply in chats:
            sequence.truncate(0)
            for logits in logits_along(sequence, prompt, reply):
                shifted = logits - logits.max(1, keepdims=True)
                rows.append(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
    return np.vstack(rows)


@functools.cache
def contents_of(name: str) -> tuple[gguf.GGUFReader, dict[str, Any]]:
    """Returns a model's file and the values of its keys, which take seconds to read."""
    with localspec.load(name, None) as model:
        reader = gguf.GGUFReader(engine_of(model).plan.target.model.path)
    return reader, {key: field.contents() for key, field in reader.fields.items()}


def quantised_matrices(reference: str, kind: Type) -> dict[str, Quantised]:
    return {
        tensor.name: (quantised(tensor.data, kind), kind)
        for tensor in contents_of(reference)[0].tensors
        if tensor.name.startswith("blk.") and tensor.data.ndim > 1 and tensor.shape[0] % 256 == 0
    }


def as_floats(matrices: dict[str, Quantised]) -> dict[str, Quantised]:
    return {
        name: (Tensor(kind, data).values().astype(np.float32), Type.F32)
        for name, (data, kind) in matrices.items()
    }


def write_variant(reference: str, changed: dict[str, Quantised], path: Path) -> str:
    reader, keys = contents_of(reference)
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, keys[key], *field.types[:2])
    for tensor in reader.tensors:
        data, kind = changed.get(tensor.name, (tensor.data, None))
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def compare(title: str, model: str, chats: list[Chat], truths: list[np.ndarray]) -> None:
    """Prints a line for each of the `truths`."""
    found = [log_probabilities(model, kernels, chats) for kernels in ("auto", "off")]
    for truth, source in zip(truths, ("the reference", "its own weights"), strict=False):
        ours, theirs = ((np.exp(truth) * (truth - each)).sum(1) for each in found)
        margin = 1.96 * (ours - theirs).std() / len(ours) ** 0.5
        print(
            f"{title} from {source}, {len(ours)} positions: ours {ours.mean():.5f},",
            f"ggml's {theirs.mean():.5f}, difference {(ours - theirs).mean():+.5f} ± {margin:.5f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("models", nargs="+", help=f"names, files, or {', '.join(TYPES)}")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens of each reply")
    arguments = parser.parse_args()
    chats = greedy_chats(arguments.reference, read_prompts(arguments.prompts), arguments.tokens)
    truth = log_probabilities(arguments.reference, "off", chats)
    for name in arguments.models:
        if name not in TYPES:
            compare(name, name, chats, [truth])
            continue
        matrices = quantised_matrices(arguments.reference, TYPES[name])
        with tempfile.TemporaryDirectory() as folder:
            model = write_variant(arguments.reference, matrices, Path(folder, "quantised.gguf"))
            exact = write_variant(
                arguments.reference, as_floats(matrices), Path(folder, "f32.gguf")
            )
            compare(name, model, chats, [truth, log_probabilities(exact, "off", chats)])


if __name__ == "__main__":
    main()
