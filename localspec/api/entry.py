"""`load` and `pull`. Their heavy imports wait until they are called."""

import inspect
import os
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Unpack

from localspec.api.model import Model
from localspec.drafters.protocol import Drafter
from localspec.engine.worker import apart
from localspec.errors import OptionError
from localspec.interrupt import Interrupt
from localspec.options import LoadOptions, declared, load_options, refuse_unknown
from localspec_registry.progress import Progress, ignore

if TYPE_CHECKING:
    from localspec_registry.pull import Pair

ModelName = str | os.PathLike[str]


def load(
    model: ModelName,
    draft: ModelName | Sequence[ModelName] | None = "auto",
    *,
    drafters: Sequence[Drafter] = (),
    **options: Unpack[LoadOptions],
) -> Model:
    """Loads an installed model, or a GGUF file by its path. Never uses the network, RPC aside.

    `draft` is `"auto"`, None, a model, or a list of models from the largest to the smallest.
    `docs/api.md` describes the options.
    """
    refuse_unknown(options, ["draft", "drafters", *declared(LoadOptions)])
    checked = load_options(options)
    if not isinstance(drafters, list | tuple) or not all(hasattr(d, "propose") for d in drafters):
        raise OptionError("drafters must be a list of objects with a `propose` method.")

    def start(interrupt: Interrupt) -> Model:
        models = open_models(Survey.of(model, draft, checked), interrupt)
        return Model(Engine(models, checked, drafters))

    from localspec.engine.engine import Engine
    from localspec.loading.opening import open_models
    from localspec.loading.survey import Survey

    return apart(start)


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
) -> "Pair":
    """Installs a model and its draft, by catalog name, `OWNER/REPO[:QUANT]` or link.

    `convert` builds the files from the maker's safetensors even where they are published. An
    exception that `progress` raises cancels the pull, and the next one resumes it.
    """
    if not isinstance(model, str):
        raise OptionError(f"The model must be a name such as 'smollm2', not {model!r:.60}.")

    from localspec_registry.pull import pull as pull_pair

    return pull_pair(model, progress or ignore, with_draft=draft, build=convert)
