"""Writes tiny targets and draft heads with random weights."""

import zlib

import numpy as np

from localspec.generated.weights import floats
from tests.support import tiny
from tests.support.architectures import HEADS, KINDS, TARGETS, TINY


def random_tensor(name, shape, size=TINY):
    """A tensor's name and shape decide its values, so a built-in head equals the file's."""
    if name == "d2t":
        random = np.random.default_rng(zlib.crc32(name.encode()))
        return np.sort(random.permutation(size.vocabulary)[: shape[0]]).astype(np.int64)
    values = floats(name, shape)
    if name == "output.weight":
        values *= 4
        values[: len(tiny.CONTROLS)] = 0
    return values * shape[-1] ** 0.5 if name == "token_embd.weight" else values


def write(path, plan, values, tokens, *, keys=(), tensors=(), metadata=(), **options):
    """`keys`, `tensors` and `metadata` replace the plan's, or with None remove them."""

    def changed(own, changes):
        return {name: value for name, value in (own | dict(changes)).items() if value is not None}

    architecture = options.pop("architecture", plan.architecture)
    keys, metadata = changed(plan.keys, keys), changed(plan.metadata, metadata)
    values = changed(values, tensors)
    return tiny.write(path, architecture, keys, values, tokens, metadata=metadata, **options)


def random_file(path, kind, size=TINY, *, tokens=None, **changes):
    """A target or a head, by its name in `architectures`. A head fits a target of the same size."""
    plan = (TARGETS | HEADS)[kind](size)
    values = {name: random_tensor(name, shape, size) for name, shape in plan.shapes.items()}
    return write(path, plan, values, tokens or tiny.large_vocabulary(size.vocabulary), **changes)


def random_pair(folder, kind, target=None, size=TINY, **changes):
    """A target and its head, which is None when built in. `changes` apply to the head."""
    if kind == "mtp":
        return random_file(folder / "mtp.gguf", kind, size, **changes), None
    target = target or KINDS[kind]
    head = random_file(folder / f"{kind}.gguf", kind, size, **changes)
    return random_file(folder / f"{target}.gguf", target, size), head
