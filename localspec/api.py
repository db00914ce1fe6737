"""`load` and `pull`. Their heavy imports wait until they are called."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Never

from localspec.drafters.protocol import Drafter
from localspec.errors import OptionError
from localspec.model import Model
from localspec.options import LoadOptions, refuse_unknown
from localspec_registry.progress import Progress, ignore

if TYPE_CHECKING:
    from localspec_registry.pull import Pair

ModelName = str | os.PathLike[str]


def load(
    model: ModelName,
    draft: ModelName | Sequence[ModelName] | None = "auto",
    *,
    context: int | None = None,
    gpu_layers: int | Literal["auto", "all"] = "auto",
    draft_gpu_layers: int | Literal["auto", "all"] = "auto",
    threads: int | None = None,
    kv_type: str = "f16",
    flash_attention: bool | None = None,
    rpc: Sequence[str] | None = None,
    drafters: Sequence[Drafter] = (),
    kernels: Literal["auto", "off"] = "auto",
    **unknown: Never,
) -> Model:
    """Loads an installed model, or a GGUF file by its path. Never uses the network, RPC aside.

    `draft` is `"auto"`, None, a model, or a list of models from the largest to the smallest.
    `context` defaults to 4096 tokens, or to the model's own limit if that is lower.
    `kernels="off"` leaves all work on the CPU to llama.cpp's own kernels.
    """
    refuse_unknown(unknown, ["draft", "drafters", *LoadOptions.__annotations__])
    options = LoadOptions(
        context, gpu_layers, draft_gpu_layers, threads, kv_type, flash_attention, rpc or (), kernels
    )
    if not isinstance(drafters, list | tuple) or not all(hasattr(d, "propose") for d in drafters):
        raise OptionError("drafters must be a list of objects with a `propose` method.")

    from localspec.engine import Engine
    from localspec.survey import Survey

    return Model(Engine.start(Survey.of(model, draft, options), drafters))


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
