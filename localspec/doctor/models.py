"""Writes a check's models, and loads them on just its device."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localspec.api.model import Model, engine_of
from localspec.backend import kernels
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

_DEBUG = 1


def start(job: Job) -> None:
    """From here on llama.cpp's log goes to the check's, which a crash does not lose."""

    def keep(level: int, text: str) -> None:
        # A back end describes its devices at the debug level, which later is only noise.
        if starting or level != _DEBUG:
            os.write(2, text.encode())

    job.step("starting llama.cpp")
    starting = True
    native.listeners.append(keep)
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


def written(job: Job, name: str, write: Callable[[Path], object]) -> Path:
    """By this check or an earlier one."""
    path = path_of(job, name)
    if not path.exists():
        job.step(f"writing the {name} model")
        write(part := path.with_suffix(".part"))
        part.replace(path)
    return path


def load(job: Job, device: str, target: Path, draft: Path | None = None, **given: Any) -> Model:
    """As `localspec.load`, on a machine with no other device and none of the user's models."""
    gpu = gpu_of(device)
    layers = "all" if gpu else 0
    given |= {"gpu_layers": layers, "draft_gpu_layers": layers, "gpu_reserve": 0}
    options = load_options(given | {"kernels": "off" if device == GGML_KERNELS else "auto"})
    job.step(doing := f"loading {target.stem.removeprefix('doctor-')} on {device}")
    survey = LoadPlan.of(target, draft, options, installed=Library([], [], []))
    machine = dataclasses.replace(survey.machine, devices=(gpu,) if gpu else ())
    survey = dataclasses.replace(survey, machine=machine)
    model = Model(
        EngineCore(open_models(survey, Interrupt(), lambda _: job.step(doing)), options, ())
    )
    plan = engine_of(model).plan
    if gpu and not plan.target.placement.is_off_cpu:
        model.close()
        raise CheckFailed(f"The model runs on {plan.target.where}. {' '.join(plan.notes)}")
    return model


def empty_slot(model: Model) -> KVSequence:
    """For direct passes, after which the model is fit for no reply."""
    context = engine_of(model).target
    context.watch(Interrupt())
    for slot in context.slots:
        slot.truncate(0)
    return context.slots[0]
