"""Gives a recurrent target more states, out of the memory that its placement leaves free.

The search counts only one sequence and the shortest chain. So more states never take a layer off
the GPU, or make the context smaller. `docs/placement.md` states the rules.
"""

import dataclasses
from collections import Counter

from localspec.backend.interface import MAX_OUTPUTS
from localspec.loading.placement.layers import ModelPlacement
from localspec.loading.placement.search import HOST_SHARE, Machine, Placement

# A chain of so many draft tokens gains more than the layers that its states may displace.
LEAST_ROLLBACK = 3


def rollback_limit(sequences: int, wanted: int) -> int:
    """The longest chain that is of use where so many sequences share a pass's outputs."""
    return min(wanted, max(LEAST_ROLLBACK, MAX_OUTPUTS // sequences - 1))


def with_most_states(
    placement: Placement, machine: Machine, sequences: int, rollback_tokens: int
) -> Placement:
    """The placement with as many of the `sequences` as fit, and then with the longest chain.

    It is unchanged if nothing larger fits. A recurrent draft gets the target's number of sequences.
    """
    if not (states := placement.target.estimate.kv_spec.states):
        return placement
    for count in range(sequences, states.sequences - 1, -1):
        longest = rollback_limit(count, rollback_tokens)
        for tokens in range(longest, min(longest, LEAST_ROLLBACK) - 1, -1):
            larger = _resized(placement, machine, count, tokens)
            if _fits(larger, placement, machine):
                return larger
    return placement


def with_rollback(placement: Placement, machine: Machine, on_our_kernels: bool) -> Placement:
    """The placement with the states that its target needs on the kernels that it has got."""
    target = placement.target
    changed = ModelPlacement(target.estimate.with_rollback(on_our_kernels), target.offload)
    return _with_models(placement, machine, [changed, *placement.drafts])


def _resized(placement: Placement, machine: Machine, sequences: int, tokens: int) -> Placement:
    models = [
        ModelPlacement(each.estimate.with_states(sequences, tokens), each.offload)
        for each in placement.models
    ]
    return _with_models(placement, machine, models)


def _with_models(placement: Placement, machine: Machine, models: list[ModelPlacement]) -> Placement:
    taken = Counter({placement.projector_gpu: placement.projector})
    for model in models:
        taken.update(model.memory())
    host = machine.host_bytes(taken)
    return dataclasses.replace(placement, target=models[0], drafts=tuple(models[1:]), host=host)


def _fits(larger: Placement, before: Placement, machine: Machine) -> bool:
    """Whether there is room in each memory of which it takes more than before."""
    taken, held = larger.on_devices(), before.on_devices()
    in_main_memory = min(machine.free - machine.kept_free, HOST_SHARE * machine.memory)
    return larger.host <= max(before.host, in_main_memory) and all(
        taken[device.name] <= max(held[device.name], device.free - machine.reserve)
        for device in machine.devices
    )
