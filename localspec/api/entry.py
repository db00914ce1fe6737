"""The functions `load` and `pull`. Their heavy imports wait until they are called."""

import contextlib
import inspect
import os
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Unpack

from localspec.api.embedding_model import EmbeddingModel, Reranker
from localspec.api.model import Model
from localspec.engine.thread import run_interruptible
from localspec.errors import OptionError
from localspec.interrupt import Interrupt, Interrupted
from localspec.options import LoadOptions, declared, load_options, refuse_unknown
from localspec.spec.proposers.protocol import Drafter
from localspec_registry.progress import Progress, Report, ignore

if TYPE_CHECKING:
    from localspec_registry.install.pull import Pair

ModelName = str | os.PathLike[str]


def load(
    model: ModelName,
    draft: ModelName | Sequence[ModelName] | None = "auto",
    *,
    drafters: Sequence[Drafter] = (),
    progress: Callable[[Progress], object] | None = None,
    **options: Unpack[LoadOptions],
) -> Model:
    """Loads an installed model, or a GGUF file by its path. Never uses the network, RPC aside.

    `draft` is `"auto"`, None, a model, a head, or a list: models from the largest to the smallest,
    and one head at most. `progress` is called from another thread, and cancels the load by raising.
    `docs/api.md` describes the options.
    """
    refuse_unknown(options, ["draft", "drafters", "progress", *declared(LoadOptions)])
    checked = load_options(options)
    if not isinstance(drafters, list | tuple) or not all(hasattr(d, "propose") for d in drafters):
        raise OptionError("drafters must be a list of objects with a `propose` method.")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function or None, not {progress!r:.60}.")

    def start(interrupt: Interrupt) -> Model:
        installed = library.scan()
        with explaining_a_preset(model):
            found = library.resolve(model, installed)
        if found.info.unfit == modelfile.EMBEDDER:
            kind = Reranker if found.info.ranks else EmbeddingModel
            return kind(PoolingEngine(found, checked, interrupt))
        shim.prepare()
        with _cancelling(progress or ignore, interrupt) as report:
            plan = LoadPlan.of(model, draft, checked, report, installed)
            models = open_models(plan, interrupt, report)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(models.resources.close)
            loaded = Model(engine := EngineCore(models, checked, drafters))
            on_failure.callback(loaded.close)
            # A projector that was only found waits for an image. A named one must fit now.
            if checked["projector"] is not None:
                engine.multimodal.open(interrupt)
            on_failure.pop_all()
        return loaded

    from localspec.api.installed import explaining_a_preset
    from localspec.backend.chat import shim
    from localspec.engine.core import EngineCore
    from localspec.engine.pooling_engine import PoolingEngine
    from localspec.loading.load_plan import LoadPlan
    from localspec.loading.loader import open_models
    from localspec_registry import library
    from localspec_registry.metadata import modelfile

    return run_interruptible(start)


@contextlib.contextmanager
def _cancelling(progress: Report, interrupt: Interrupt) -> Iterator[Report]:
    """Wraps `progress`, since an exception cannot pass through llama.cpp's progress callback.

    The wrapper sets the interrupt instead, and the exception is raised afterwards.
    """
    raised: list[BaseException] = []

    def report(step: Progress) -> None:
        try:
            if not raised:
                progress(step)
        except BaseException as error:
            raised.append(error)
            interrupt.set()

    try:
        yield report
    except Interrupted:
        if raised:
            raise raised[0] from None
        raise


def _spell_out(function: Callable[..., object], kind: type) -> None:
    """Shows the options in the function's signature, for `help` and `inspect`."""
    signature, types = inspect.signature(function), typing.get_type_hints(kind)
    *own, rest = signature.parameters.values()
    options = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=option.default, annotation=types[name])
        for name, option in declared(kind).items()
    ]
    function.__dict__["__signature__"] = signature.replace(parameters=[*own, *options, rest])


_spell_out(load, LoadOptions)


def pull(
    model: str,
    progress: Callable[[Progress], object] | None = None,
    *,
    draft: bool = True,
    convert: bool = False,
    projector: bool = True,
) -> "Pair":
    """Installs a model, its draft and any projector, by catalog name, `OWNER/REPO[:TAG]` or link.

    `convert` builds the files from the maker's safetensors even where they are published. An
    exception that `progress` raises cancels the pull, and the next one resumes it.
    """
    if not isinstance(model, str):
        raise OptionError(f"The model must be a name such as 'smollm2', not {model!r:.60}.")

    from localspec.backend.model.quantise import quantise
    from localspec_registry.install.pull import pull as pull_pair

    return pull_pair(model, progress or ignore, quantise, draft, convert, projector)
