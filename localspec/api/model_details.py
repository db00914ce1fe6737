"""The details of a loaded model that the front ends need, beyond the public interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from localspec.api.embedding_model import EmbeddingModel
from localspec.api.model import Model, engine_of
from localspec.backend.kernels import Kernels
from localspec.backend.model.tokenizer import Tokenizer
from localspec.engine.pooling_engine import memory_for
from localspec.options import RequestOptions
from localspec_registry.library import LocalModel


@dataclass(frozen=True)
class ModelDetails:
    """A snapshot of a loaded model. An embedding model has the defaults of the later fields.

    `host` is its bytes of main memory, and `devices` has its bytes on each GPU, by name. `notices`
    are those of the load, and `sampling` has the options that its files recommend.
    """

    file: LocalModel
    tokenizer: Tokenizer
    host: int
    devices: Mapping[str, int]
    parallel: int = 1
    notices: Sequence[str] = ()
    sampling: RequestOptions = field(default_factory=RequestOptions)
    chat_template: str = ""
    kernels: Kernels | None = None
    kernel_share: float = 0.0
    has_lost_worker: Callable[[], bool] = lambda: False

    @property
    def on_gpus(self) -> int:
        return sum(self.devices.values())


def details_of(model: Model) -> ModelDetails:
    if isinstance(model, EmbeddingModel):
        file, tokenizer = model._pooling_engine.model, model._pooling_engine.tokenizer
        if model.device == "CPU":
            return ModelDetails(file, tokenizer, memory_for(file), {})
        return ModelDetails(file, tokenizer, 0, {model.device: memory_for(file)})
    engine = engine_of(model)
    return ModelDetails(
        file=engine.plan.target.model,
        tokenizer=engine.tokenizer,
        host=engine.plan.placement.host,
        devices=engine.plan.placement.on_devices(),
        parallel=engine.parallel,
        notices=tuple(engine.plan.notes),
        sampling=engine.sampling,
        chat_template=engine.prompts.source,
        kernels=engine.plan.target.kernels,
        kernel_share=engine.kernel_share,
        has_lost_worker=lambda: bool(engine.target.weights.connections.loss),
    )
