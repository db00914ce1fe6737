"""Plans a context with more tokens or more sequences, and finds what free memory allows.

`docs/placement.md` states the rules.
"""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from localspec.backend.ffi import devices
from localspec.backend.ffi.layout import Device, KVCacheConfig
from localspec.errors import LoadError
from localspec.loading import hardware, metal
from localspec.loading.load_plan import LoadPlan, ModelPlan
from localspec.loading.placement import search
from localspec.loading.placement.search import (
    HOST_SHARE,
    KEPT_FREE,
    Machine,
    RejectReason,
    context_sizes,
)


class GrowthPlanner:
    """Makes the load plans for one load's later, larger contexts.

    `unplaced` is the load's plan before placement, and `first` is the plan that was loaded. The
    context never grows past `longest`. Any thread may call `limit`.
    """

    def __init__(
        self,
        unplaced: LoadPlan,
        first: LoadPlan,
        is_projector_loaded: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_projector_loaded = is_projector_loaded
        self._unplaced, self._excess = unplaced, first.placement.excess
        self.longest = unplaced.target.longest
        self._least_memory: dict[int, float] = {}

    def limit(self, current: LoadPlan, loaded: bool = True) -> int:
        """The size that the context could have, with the memory that is free at this moment.

        Unless the plan is `loaded`, its own memory is still among what is free.
        """
        if (size := current.target.settings.size) >= self.longest:
            return size
        sizes, budget = context_sizes(size, self.longest), self._budget(current, loaded)

        def is_too_large(tokens: int) -> bool:
            return self._least_main_memory(current, tokens) > budget

        if not is_too_large(sizes[-1]):
            return sizes[-1]
        return [size, *sizes][bisect.bisect_left(sizes, True, key=is_too_large)]

    def plans(self, current: LoadPlan, tokens: int, copy_bytes: int) -> list[LoadPlan]:
        """The plans to try in turn for a context of at least `tokens`.

        `copy_bytes` of main memory are kept for a copy of the KV cache. The context doubles where
        that costs nothing, and otherwise takes the smallest step.
        """
        size, budget = current.target.settings.size, self._budget(current) - copy_bytes
        # A copy of the cache is made while the old context is still there.
        if copy_bytes and budget < current.placement.host:
            return []
        sizes = [each for each in context_sizes(size, self.longest) if each >= tokens]
        doubled = next((each for each in sizes if each >= 2 * size), sizes[-1])
        return self._plans_within(current, sorted({sizes[0], doubled}), budget)

    def plans_again(self, current: LoadPlan) -> list[LoadPlan]:
        """The plans to try in turn for the present size, with the memory that is free now."""
        return self._plans_within(current, [current.target.settings.size], self._budget(current))

    def with_sequences(self, current: LoadPlan, count: int, copy_bytes: int) -> LoadPlan | None:
        """The plan with states for up to `count` sequences, or None if no more fit.

        Nothing else changes, except that chains may get shorter.
        """
        if (budget := self._budget(current) - copy_bytes) < current.placement.host:
            return None
        plan = current.with_most_states(count, self._machine(current, budget))
        return plan if plan.target.settings.parallel > current.target.settings.parallel else None

    def _machine(self, current: LoadPlan, budget: int) -> Machine:
        """The machine as it is now, where the models may take all of `budget`."""
        return replace(
            self._unplaced.machine,
            devices=tuple(self._devices(current)),
            memory=math.ceil((budget + 1) / HOST_SHARE),
            free=budget,
            kept_free=0,
        )

    def _plans_within(self, current: LoadPlan, sizes: list[int], budget: int) -> list[LoadPlan]:
        unplaced = self._resized(current, sizes, self._machine(current, budget))
        plans = []
        with contextlib.suppress(LoadError):
            for plan in unplaced.attempts():
                plans.append(plan)
        return [plan for plan in plans if plan.placement.excess <= self._excess]

    def give_up(self, current: LoadPlan, tokens: int) -> None:
        """Lowers `longest` below `tokens`, after every plan for that size has failed."""
        size = current.target.settings.size
        smaller = (each for each in context_sizes(size, self.longest) if each < tokens)
        self.longest = max(smaller, default=size)

    def advice(self, limit: int) -> str:
        """What to do about a prompt that is over the limit."""
        target = self._unplaced.target
        if limit < target.longest:
            return "Shorten it, or free some memory for more, or use a smaller model."
        if limit < target.model.info.trained_context:
            return "Shorten it, or load the model with a larger context, or with context auto."
        return "Shorten it, or use a model that was trained on longer texts."

    def _least_main_memory(self, current: LoadPlan, tokens: int) -> float:
        """The main memory that a context of `tokens` needs, with automatic drafts left out."""
        if tokens not in self._least_memory:
            unplaced = self._resized(current, [tokens], self._unplaced.machine)
            if unplaced.head and not unplaced.head.required:
                unplaced = unplaced.without_head("")
            target, drafts = unplaced.memory_requests
            required = [draft for draft in drafts if draft.required]
            try:
                plans = search.place(target, required, unplaced.machine)
            except LoadError:
                plans = []
            possible = (p for p in plans if p.reject_reason == RejectReason.NONE)
            hosts = (plan.host for plan in possible if plan.excess <= self._excess)
            self._least_memory[tokens] = min(hosts, default=math.inf)
        return self._least_memory[tokens]

    def _resized(self, current: LoadPlan, sizes: list[int], machine: Machine) -> LoadPlan:
        """The unplaced plan for other sizes. A dropped draft or a quantised KV cache stays so."""
        unplaced = self._unplaced
        if unplaced.head and not current.head:
            unplaced = unplaced.without_head("")
        drafts = zip(unplaced.drafts, current.drafts, strict=False)
        return replace(
            unplaced,
            target=_resized(unplaced.target, current.target, sizes),
            drafts=tuple(_resized(first, now, sizes) for first, now in drafts),
            machine=machine,
            notes=(),
            sequences=current.target.settings.parallel,
        )

    def _devices(self, current: LoadPlan) -> Iterator[Device]:
        """The devices, each with the memory that it would have free now without our models."""
        gpus = metal.with_real_free_memory(devices.gpus(), current.target.model.path)
        free = {gpu.name: gpu.free for gpu in gpus}
        held = current.placement.on_devices(with_projector=self._is_projector_loaded())
        for device in self._unplaced.devices:
            now = free.get(device.name, device.free) + held[device.name]
            yield replace(device, free=min(device.free, now))

    def _budget(self, current: LoadPlan, loaded: bool = True) -> int:
        """The main memory that the models may take in all."""
        plan = current.placement
        counted_as_free = mapped_bytes(current) if loaded else plan.host
        if loaded and not self._is_projector_loaded():
            counted_as_free += plan.projector_on_host
        spare = max(0, hardware.available_memory() - counted_as_free - KEPT_FREE)
        return int(min(plan.host + spare, HOST_SHARE * hardware.total_memory()))


def _resized(first: ModelPlan, now: ModelPlan, sizes: list[int]) -> ModelPlan:
    own = tuple(min(size, first.longest) for size in sizes)
    request = replace(first.memory_request, sizes=own, projector_must_fit=True)
    if (kv_type := now.settings.kv_type) != first.settings.kv_type:
        quantised = request.with_cache(KVCacheConfig(own[0], kv_type))
        request = replace(request, estimate=quantised, may_quantise_kv=False)
    # Weights that there was no memory to repack stay on llama.cpp's kernels.
    kernels = first.kernels if now.kernels or now.placement.is_off_cpu else None
    return replace(first, memory_request=request, kernels=kernels)


def mapped_bytes(plan: LoadPlan) -> int:
    """The bytes of weights that the CPU reads by mmap. The system counts those pages as free."""
    mapped = 0.0
    for each in plan.models:
        repacked = each.memory_request.estimate.kernel_share if each.kernels else 0
        mapped += each.placement.weights()[None] * (1 - repacked)
    return int(mapped)
