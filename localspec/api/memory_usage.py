"""What a loaded model occupies, and whether another fits beside it. Not public."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.api.embedding_model import EmbeddingModel
from localspec.api.model import Model, engine_of
from localspec.backend.model.tokenizer import Tokenizer
from localspec.engine.pooling_engine import longest_text, memory_for
from localspec.loading import capacity, hardware
from localspec.loading.load_plan import LoadPlan
from localspec.loading.placement.search import HOST_SHARE
from localspec.options import load_options
from localspec_registry.library import LocalModel


@dataclass(frozen=True)
class MemoryUsage:
    """`host` bytes of main memory, and the bytes on each device by its name."""

    file: LocalModel
    tokenizer: Tokenizer
    host: int
    devices: Mapping[str, int] = field(default_factory=dict)
    parallel: int = 1
    notices: Sequence[str] = ()
    has_lost_worker: Callable[[], bool] = bool

    @property
    def on_gpus(self) -> int:
        return sum(self.devices.values())


def residence_of(model: Model) -> MemoryUsage:
    if isinstance(model, EmbeddingModel):
        encoder = model._encoder
        size = memory_for(encoder.model)
        if model.device == "CPU":
            return MemoryUsage(encoder.model, encoder.tokenizer, size)
        return MemoryUsage(encoder.model, encoder.tokenizer, 0, {model.device: size})
    engine = engine_of(model)
    plan, file = engine.plan.placement, engine.plan.target.model
    return MemoryUsage(
        file,
        engine.tokenizer,
        plan.host,
        plan.on_devices(),
        engine.parallel,
        engine.plan.notes,
        lambda: bool(engine.target.weights.connections.loss),
    )


def expected_context(file: LocalModel, loading: Mapping[str, Any]) -> int:
    """What `Model.context` is likely to be once it is loaded, from the file's header alone."""
    asked = loading.get("context")
    if file.info.unfit:
        return longest_text(file, asked)
    return asked if isinstance(asked, int) else capacity.likely_context(file)


def fits_beside(
    file: LocalModel, loading: Mapping[str, Any], others: Sequence[MemoryUsage]
) -> bool:
    """Whether it can have the place and the context that it would get alone.

    Mapped weights count as free memory, so what the others hold is subtracted from the total too.
    """
    if loading.get("rpc"):
        return False  # A worker serves one model at a time.
    held = sum(other.host for other in others)
    room = min(hardware.available_memory(), HOST_SHARE * hardware.total_memory() - held)
    if file.info.unfit:
        return memory_for(file) <= room
    options = load_options({name: value for name, value in loading.items() if name != "draft"})
    survey = LoadPlan.of(file.path, loading.get("draft", "auto"), options)
    machine = survey.machine
    emptied = tuple(
        dataclasses.replace(d, free=d.free + sum(o.devices.get(d.name, 0) for o in others))
        for d in machine.devices
    )
    alone = dataclasses.replace(machine, devices=emptied, free=machine.free + held)
    plan = dataclasses.replace(survey, machine=alone).placed().placement
    free = {device.name: device.free - machine.reserve for device in machine.devices}
    return plan.host <= room and all(n <= free[name] for name, n in plan.on_devices().items())
