"""Parts for the tests of `distill`. PyTorch runs only in child processes, as in the product."""

import importlib.util

import numpy as np
import psutil
import pytest

from localspec.backend import children, sandbox
from localspec.distillation.dataset import ROW, Part
from localspec.distillation.head_file import HeadFile
from localspec.distillation.job import Distillation
from localspec.options import load_options
from localspec_registry import library
from localspec_registry.install.installer import install_distilled
from localspec_registry.metadata.distilled import DistillRecord, weights_digest
from localspec_registry.progress import ignore

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


class SteppingClock:
    """A second passes with each forward pass of the target, and with each step of training."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 1
        return self.now


def job(model, seconds, report=ignore, disk=10**9):
    options = load_options({"threads": 1})
    return Distillation(library.resolve(model), seconds, disk, options, report, SteppingClock())


def installed_head(head, target, **fields):
    """Installs a head's file as if it had been distilled from the target."""
    model = library.resolve(target)
    record = {"target": model.name, "weights": weights_digest(model.path), "minutes": 60.0}
    record |= {"tokens": 5000, "prompts": 0, "chats": 0, "base": "", "acceptance": 0.5}
    record |= {"curve": [[60.0, 0.5]], "rival": "", "speedup": 1.3} | fields
    return install_distilled(head, DistillRecord(**record), None, ignore)


def in_child(function, *arguments):
    child = sandbox.Sandbox()
    try:
        return child.call(sandbox.UNLIMITED, function, *arguments)
    finally:
        child.stop()


def trainers_logits(heads, target, tokens, states, copies):
    """For each head, the logits of two guesses in a row from every token, as training has them.

    Each head is then written to its path in `copies`.
    """
    import torch

    from localspec.distillation.training.batches import PackedBatch
    from localspec.distillation.training.trainer import Trainer

    rows, steps = np.zeros((1, len(tokens)), ROW), np.arange(len(tokens))[None]
    rows["token"], rows["part"], rows["scale"] = tokens, Part.REPLY, 4.0
    batch = PackedBatch(rows, np.float16(states[None] / 4), steps, steps[:, ::-1])
    results = []
    for head, copy in zip(heads, copies, strict=True):
        file = HeadFile.read(head, target)
        arrays = {name: matrix.whole() for name, matrix in file.weights.items()}
        weights = {name: torch.from_numpy(values) for name, values in arrays.items()}
        kept = np.arange(len(file.output))
        trainer = Trainer(file, kept, weights, {}, torch.device("cpu"), bfloat16=False)
        with torch.no_grad():
            guesses = trainer._guess(batch, 2, (Part.REPLY,))
            logits = [each.states.numpy() @ file.output.rows(kept).T for each in guesses]
        file.write(copy, arrays, kept, [0, 1, 2], 512)
        results.append((file.output_ids, logits))
    return results


def lowered_priority():
    children.lower_priority()
    return psutil.Process().nice()
