"""Grows the context. llama.cpp cannot resize one, so each is saved, freed, made anew and filled."""

from collections.abc import Callable, Sequence

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.interface import MAX_OUTPUTS
from localspec.engine.pipeline import Pipeline
from localspec.errors import ContextError, LoadError
from localspec.interrupt import Interrupt
from localspec.loading.growth import GrowthPlanner
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import LoadedModels


class ContextGrowth:
    """Replaces the `pipeline` of the present contexts by a larger one, on the engine's thread.

    If not even the old contexts can be made again, `failure` says why, and nothing more can run.
    Setting `closing` stops the loading of weights. Each new pipeline is given to `configure`.
    """

    def __init__(
        self,
        models: LoadedModels,
        make_pipeline: Callable[[], Pipeline],
        has_projector: Callable[[], bool],
    ) -> None:
        self._models, self._make_pipeline = models, make_pipeline
        self.pipeline = make_pipeline()
        self.planner = GrowthPlanner(models.unplaced, models.plan, has_projector)
        self.closing = Interrupt()
        self.failure: LoadError | None = None
        self.configure: Callable[[Pipeline], None] = lambda _: None
        # This is lowered when an allocation fails, so that it is not tried for every request.
        self._most_sequences = MAX_OUTPUTS

    def loaded_target(self) -> LlamaContext:
        if self.failure:
            raise self.failure
        return self.pipeline.target

    def grow(
        self, needed: int, wanted: int, preempt: Callable[[], None], unloading: Callable[[], None]
    ) -> str:
        """Makes room for `wanted` tokens, or at least `needed`, and says what that has cost.

        `preempt` is called to take all requests off the contexts, and `unloading` before the
        target's weights or its projector are placed anew.
        """
        weights, before = self.loaded_target().weights, self.pipeline.plan
        weights.file.require_unchanged()
        weights.connections.require_alive()
        if needed > (limit := self.planner.limit(before)):
            raise self._overflow(needed)
        tokens = min(wanted, limit)
        with_cache = bool(plans := self.planner.plans(before, tokens, self._bytes_in_use()))
        plans = plans or self.planner.plans(before, tokens, 0)
        held = self.pipeline.cache_managers[0].cells_in_use
        if plans := list(filter(self._models.can_reopen, plans)):
            preempt()
            self._replace([*plans, before], with_cache, unloading)
        if (size := self.pipeline.target.size) < needed:
            self.planner.give_up(self.pipeline.plan, needed)
            raise self._overflow(needed)
        costs = [note for note in self.pipeline.plan.notes if note not in before.notes]
        if self.pipeline.cache_managers[0].cells_in_use < held:
            costs.append("Its cache could not be kept, so the text is prefilled again.")
        return " ".join([f"The context has grown to {size:,} tokens.", *costs]) if costs else ""

    def add_sequences(
        self, count: int, preempt: Callable[[], None], unloading: Callable[[], None]
    ) -> str:
        """Makes room for `count` replies at once, or for as many as fit, and says what that costs.

        The arguments are those of `grow`.
        """
        weights, before = self.loaded_target().weights, self.pipeline.plan
        weights.file.require_unchanged()
        weights.connections.require_alive()
        count = min(count, self._most_sequences)
        plan = self.planner.with_sequences(before, count, self._bytes_in_use())
        if not (plan and self._models.can_reopen(plan)):
            return ""
        preempt()
        self._replace([plan, before], True, unloading)
        if self.pipeline.target.settings.parallel < plan.target.settings.parallel:
            self._most_sequences = plan.target.settings.parallel - 1
        return " ".join(note for note in self.pipeline.plan.notes if note not in before.notes)

    def recover(self, unloading: Callable[[], None]) -> str:
        """Makes the contexts anew after a pass has failed, and says what has had to change.

        They are planned with the memory that is free now, as a shortage is the usual cause.
        """
        before = self.pipeline.plan
        plans = filter(self._models.can_reopen, self.planner.plans_again(before))
        self._replace([*plans, before], False, unloading)
        return " ".join(note for note in self.pipeline.plan.notes if note not in before.notes)

    def _bytes_in_use(self) -> int:
        """What a copy of the cached sequences would take."""
        total, pipeline = 0, self.pipeline
        for cache_manager, model in zip(pipeline.cache_managers, pipeline.plan.models, strict=True):
            estimate = model.memory_request.estimate
            in_cells = estimate.cache_bytes - estimate.state_bytes
            total += in_cells * cache_manager.cells_in_use // model.settings.size
            if states := estimate.kv_spec.states:
                total += int(states.size) * cache_manager.sequences_in_use
        return total

    def _replace(
        self, plans: Sequence[LoadPlan], with_cache: bool, unloading: Callable[[], None]
    ) -> None:
        old = self.pipeline
        old.save_measurements()
        try:
            caches = [cache_manager.hand_over(with_cache) for cache_manager in old.cache_managers]
            self._models.reopen(plans, self.closing, unloading)
        except Exception as error:
            self.failure = LoadError(
                f"The context failed to grow, or to be made anew. Load the model again. {error}"
            )
            raise self.failure from error
        self.pipeline = new = self._make_pipeline()
        self.configure(new)
        for index, cache_manager in enumerate(new.cache_managers):
            if new.models[index].long_rope == old.models[index].long_rope:
                cache_manager.take_over(caches[index])

    def _overflow(self, needed: int) -> ContextError:
        limit = self.planner.limit(self.pipeline.plan)
        return ContextError.of(needed - 1, limit, self.planner.advice(limit))
