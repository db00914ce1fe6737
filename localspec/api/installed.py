"""What the user has on this machine: models and presets."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from localspec.errors import OptionError
from localspec.settings.reader import read_defaults
from localspec.settings.values import Preset
from localspec_registry import library
from localspec_registry.errors import ModelNotFoundError


@dataclass(frozen=True)
class InstalledModel:
    """A model that `load` takes by its `name`. `size` is in bytes, and `path` is its first file.

    `origin` says how it came here, such as `downloaded`, `imported` or `Ollama`.
    """

    name: str
    kind: Literal["model", "embedding"]
    path: Path
    size: int
    parameters: int
    architecture: str
    origin: str


def list_models() -> list[InstalledModel]:
    """The models on this machine, by name. It loads none, and never uses the network."""
    installed = library.scan()
    return [
        InstalledModel(
            name=model.name,
            kind="embedding" if model.info.unfit else "model",
            path=model.path,
            size=model.info.size,
            parameters=model.info.parameters,
            architecture=model.info.architecture,
            origin=model.origin,
        )
        for model in sorted(installed.models + installed.embedders, key=lambda model: model.name)
    ]


def preset(name: str) -> Preset:
    """A preset of `settings.toml`, over that file's `model` and `[load]`, as `run` takes it."""
    if not isinstance(name, str):
        raise OptionError(f"A preset's name must be a string, not {name!r:.60}.")
    settings = read_defaults()
    own = settings.preset(name)
    return replace(own, model=own.model or settings.model, load=settings.load | own.load)


def list_presets() -> list[str]:
    """The names of the presets in `settings.toml`."""
    return list(read_defaults().presets)


@contextlib.contextmanager
def explaining_a_preset(name: object) -> Iterator[None]:
    """Says how to use a preset, if its name is taken for a model's and is not found."""
    try:
        yield
    except ModelNotFoundError as error:
        with contextlib.suppress(OptionError):
            if name in list_presets():
                raise ModelNotFoundError(
                    f"{name} is a preset. localspec.preset({name!r}) gives its model and options."
                ) from error
        raise
