"""This module writes a check's models, and loads them on the check's device alone."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localspec.api.model import Model, engine_of
from localspec.backend import kernels
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.backend.interface import KVSequence
from localspec.doctor.job import Job
from localspec.doctor.results import GGML_KERNELS, OUR_KERNELS, CheckFailed, CheckSkipped
from localspec.engine.core import EngineCore
from localspec.interrupt import Interrupt
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.options import load_options
from localspec_registry.library import Library

_GGML_LOG_LEVEL_DEBUG = 1


def start_llama_cpp(job: Job) -> None:
    """Starts the back ends, and sends llama.cpp's log to stderr, where it survives a crash."""

    def write_log(level: int, text: str) -> None:
        # A back end describes its devices at the debug level, which later is only noise.
        if starting or level != _GGML_LOG_LEVEL_DEBUG:
            os.write(2, text.encode())

    job.step("starting llama.cpp")
    starting = True
    native.listeners.append(write_log)
    devices.gpus()
    starting = False


def require_device(job: Job) -> None:
    if job.device == OUR_KERNELS and not kernels.start():
        raise CheckSkipped("This processor has neither AVX2 nor NEON with dot product.")


def gpu_of(device: str) -> Device | None:
    if device in (OUR_KERNELS, GGML_KERNELS):
        return None
    if not (found := [gpu for gpu in devices.gpus() if gpu.name == device]):
        raise CheckFailed(f"llama.cpp no longer finds {device}.")
    return found[0]


def path_of(job: Job, name: str) -> Path:
    return job.folder / f"doctor-{name}.gguf"


def ensure_model(job: Job, name: str, write: Callable[[Path], object]) -> Path:
    """Returns a model's path, and writes the file unless an earlier check has done so."""
    path = path_of(job, name)
    if not path.exists():
        job.step(f"writing the {name} model")
        write(part := path.with_suffix(".part"))
        part.replace(path)
    return path


def load(job: Job, device: str, target: Path, draft: Path | None = None, **given: Any) -> Model:
    """Loads as `localspec.load` does, but hides all other devices and the user's models."""
    gpu = gpu_of(device)
    layers = "all" if gpu else 0
    given |= {"gpu_layers": layers, "draft_gpu_layers": layers, "gpu_reserve": 0}
    options = load_options(given | {"kernels": "off" if device == GGML_KERNELS else "auto"})
    job.step(doing := f"loading {target.stem.removeprefix('doctor-')} on {device}")
    plan = LoadPlan.of(target, draft, options, installed=Library([], [], []))
    machine = dataclasses.replace(plan.machine, devices=(gpu,) if gpu else ())
    plan = dataclasses.replace(plan, machine=machine)
    model = Model(
        EngineCore(open_models(plan, Interrupt(), lambda _: job.step(doing)), options, ())
    )
    plan = engine_of(model).plan
    if gpu and not plan.target.placement.is_off_cpu:
        model.close()
        raise CheckFailed(f"The model runs on {plan.target.where}. {' '.join(plan.notes)}")
    return model


def empty_sequence(context: LlamaContext) -> KVSequence:
    """Returns a sequence for direct forward passes. The model must not generate after that."""
    context.watch(Interrupt())
    for sequence in context.sequences:
        sequence.truncate(0)
    return context.sequences[0]
