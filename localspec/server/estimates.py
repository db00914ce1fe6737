"""Estimates for a model that is not loaded yet: its context, and whether it fits beside others."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.api.model_details import ModelDetails
from localspec.engine.pooling_engine import longest_text, memory_for
from localspec.loading import capacity, hardware
from localspec.loading.load_plan import LoadPlan
from localspec.loading.placement.search import HOST_SHARE
from localspec.options import load_options
from localspec_registry.library import LocalModel


def expected_context(file: LocalModel, keywords: Mapping[str, Any]) -> int:
    """What `Model.context` is likely to be once it is loaded, from the file's header alone."""
    requested = keywords.get("context")
    if file.info.unfit:
        return longest_text(file, requested)
    return requested if isinstance(requested, int) else capacity.likely_context(file)


def fits_beside(
    file: LocalModel, keywords: Mapping[str, Any], others: Sequence[ModelDetails]
) -> bool:
    """Whether the model can have the devices and the context that it would get alone.

    Mapped weights count as free memory, so what the others hold is subtracted from the total too.
    """
    if keywords.get("rpc"):
        return False  # A worker serves one model at a time.
    held = sum(other.host for other in others)
    room = min(hardware.available_memory(), HOST_SHARE * hardware.total_memory() - held)
    if file.info.unfit:
        return memory_for(file) <= room
    options = load_options({name: value for name, value in keywords.items() if name != "draft"})
    unplaced = LoadPlan.of(file.path, keywords.get("draft", "auto"), options)
    machine = unplaced.machine
    emptied = tuple(
        dataclasses.replace(d, free=d.free + sum(o.devices.get(d.name, 0) for o in others))
        for d in machine.devices
    )
    alone = dataclasses.replace(machine, devices=emptied, free=machine.free + held)
    placement = unplaced.placed_with_fewest_states(alone).placement
    free = {device.name: device.free - machine.reserve for device in machine.devices}
    return placement.host <= room and all(
        n <= free[name] for name, n in placement.on_devices().items()
    )
