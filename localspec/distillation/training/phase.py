"""The phase in which the head trains on the shards that are on disk."""

import itertools
import math
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from localspec.distillation.dataset import HELD_OUT, Dataset, Example, Part
from localspec.distillation.head_file import TRAINED, HeadFile, base_in
from localspec.distillation.phases import PhaseReport, Stopwatch, Training
from localspec.distillation.training import batches
from localspec.distillation.training.device import choose_device, prefers_bfloat16
from localspec.distillation.training.initial import TargetSample, initial_weights
from localspec.distillation.training.trainer import Trainer
from localspec.errors import DistillError
from localspec_registry import storage
from localspec_registry.metadata import modelfile

_CHECKPOINT, _OPTIMIZER = "checkpoint.safetensors", "optimizer."
_SAVE_SECONDS = 60.0
# The guesses in a row that successive batches train. The first guess matters most.
_DEPTHS = (1, 1, 3, 1, 2)
_CPU_ROWS, _GPU_ROWS = 2, 4
_WARM_UP_STEPS, _DECAY_SHARE, _LEAST_RATE = 15, 0.7, 0.02
_SAMPLE_TOKENS = 8192


def run(task: Training, report: Callable[[PhaseReport], object]) -> None:
    phase, stopwatch = task.phase, Stopwatch(task.phase.clock)
    base = base_in(phase.folder)
    file = HeadFile.read(base, phase.path) if base else HeadFile.new(phase.path)
    device = choose_device(phase.options, file.training_bytes)
    try:
        _train(task, file, device, stopwatch, report)
    except RuntimeError as error:
        if device.type == "cpu":
            raise
        advice = "To train on the CPU, set gpu_layers to 0"
        raise DistillError(f"{device.type.upper()} failed ({error}). {advice}") from error


def _train(
    task: Training,
    file: HeadFile,
    device: torch.device,
    stopwatch: Stopwatch,
    report: Callable[[PhaseReport], object],
) -> None:
    phase = task.phase
    dataset = Dataset(phase.folder, 3 * file.config.target_width)
    # MPS refuses some empty tensors, which a chat without a reply would give.
    held_out = [each for each in dataset.examples(HELD_OUT) if each.tokens(Part.REPLY)]
    examples = [example for shard in dataset.shards() for example in dataset.examples(shard)]
    generator = random.Random(len(examples) + round(task.done))
    torch.manual_seed(generator.getrandbits(32))
    frequencies = _frequencies(examples, file)
    rows = np.argsort(-frequencies, kind="stable")[: file.vocabulary_size]
    checkpoint = phase.folder / _CHECKPOINT
    weights, optimizer_state = _load(checkpoint)
    weights = weights or _first_weights(file, examples, rows, frequencies)
    trainer = Trainer(file, rows, weights, optimizer_state, device, prefers_bfloat16(device))
    curve, best = list[tuple[float, float]](), task.best
    context = modelfile.describe(phase.path).trained_context

    def save() -> float:
        nonlocal best
        acceptance = trainer.acceptance(map(batches.alone, held_out))
        _save(checkpoint, trainer)
        if acceptance >= best:
            arrays = {name: each.detach().cpu().numpy() for name, each in trainer.weights.items()}
            file.write(phase.folder / TRAINED, arrays, rows, phase.layers, context)
            best = acceptance
        curve.append((stopwatch.read(), acceptance))
        report(PhaseReport(stopwatch.seconds, True, curve=tuple(curve)))
        return stopwatch.seconds

    saved_at = 0.0 if checkpoint.exists() else save()
    count = _CPU_ROWS if device.type == "cpu" else _GPU_ROWS
    stream = batches.packed(batches.shuffled(examples, generator), count, generator)
    for step, batch in enumerate(stream):
        left = (task.left - stopwatch.seconds) / (task.done + task.left)
        rate = min((step + 1) / _WARM_UP_STEPS, 1, max(_LEAST_RATE, left / _DECAY_SHARE))
        loss = trainer.train(batch, _DEPTHS[step % len(_DEPTHS)], rate)
        if not math.isfinite(loss):
            raise DistillError("The target's hidden states, or the head's, are not finite")
        if stopwatch.read() >= phase.seconds:
            break
        if saved_at + _SAVE_SECONDS <= stopwatch.seconds < phase.seconds - _SAVE_SECONDS / 4:
            saved_at = save()
        report(PhaseReport(stopwatch.seconds, curve=tuple(curve)))
    save()


def _frequencies(examples: Sequence[Example], file: HeadFile) -> NDArray[np.float64]:
    """The target's summed probability for the token of each row of the output matrix.

    Of tokens that are rare here, those of an earlier head come first, and then the lowest ids.
    """
    size = len(file.embeddings)
    sums = 0.01 * (1 - np.arange(size) / size)
    sums[file.earlier_ids] += 0.5
    for example in examples:
        rows = example.rows[example.rows["part"] != Part.TEMPLATE]
        odds = np.exp(rows["logits"].astype(np.float32))
        np.add.at(sums, rows["ids"], odds / odds.sum(1, keepdims=True))
    frequencies: NDArray[np.float64] = sums[file.output_ids]
    return frequencies


def _first_weights(
    file: HeadFile,
    examples: Sequence[Example],
    rows: NDArray[np.int64],
    frequencies: NDArray[np.float64],
) -> dict[str, Tensor]:
    if file.weights:
        return {name: torch.from_numpy(matrix.whole()) for name, matrix in file.weights.items()}
    totals = itertools.accumulate(map(len, examples), initial=0)
    chosen = [e for e, before in zip(examples, totals, strict=False) if before < _SAMPLE_TOKENS]
    chat_rows = np.concatenate([example.rows for example in chosen])
    is_text = chat_rows["part"] != Part.TEMPLATE
    arrays = (
        np.concatenate([example.states() for example in chosen])[is_text],
        file.embeddings.rows(chat_rows["token"][is_text]),
        file.embeddings.rows(file.output_ids[rows]),
        file.output.rows(rows),
        frequencies[rows],
    )
    sample = TargetSample(*(torch.from_numpy(each).float() for each in arrays))
    return initial_weights(file.config, sample)


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights and the optimizer's state. It is not mapped, as Windows could not replace it."""
    try:
        weights = safetensors.torch.load(path.read_bytes()) if path.exists() else {}
    except safetensors.SafetensorError as error:
        raise storage.damaged(path) from error
    kept = [name for name in weights if name.startswith(_OPTIMIZER)]
    return weights, {name.removeprefix(_OPTIMIZER): weights.pop(name) for name in kept}


def _save(path: Path, trainer: Trainer) -> None:
    tensors = trainer.weights | {_OPTIMIZER + n: t for n, t in trainer.optimizer.state.items()}
    data = safetensors.torch.save({name: each.detach().cpu() for name, each in tensors.items()})
    with (scratch := path.with_suffix(".part")).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    storage.replace(scratch, path)
