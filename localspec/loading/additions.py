"""The files that are loaded with a target: its LoRA adapters and its projector."""

import os
from dataclasses import dataclass
from pathlib import Path

from localspec.backend import trial
from localspec.backend.weights import Weights
from localspec.errors import LoadError
from localspec.interrupt import Interrupt
from localspec.options import LoadOptions
from localspec_registry import modelfile, projectors
from localspec_registry.library import LocalModel, ModelName


@dataclass(frozen=True)
class Additions:
    adapters: tuple[Path, ...] = ()
    projector: Path | None = None

    @classmethod
    def of(cls, target: LocalModel, options: LoadOptions) -> "Additions":
        lora, named = options["lora"], options["projector"]
        adapters = [lora] if isinstance(lora, str | os.PathLike) else lora or ()
        return cls(
            tuple(_checked(each, "an adapter", "convert_lora_to_gguf.py") for each in adapters),
            projectors.find(target)
            if named is None
            else _checked(named, modelfile.PROJECTOR, "convert_hf_to_gguf.py --mmproj"),
        )

    def adapt(self, weights: Weights, name: str, threads: int, interrupt: Interrupt) -> None:
        if self.adapters:
            trial.require_sound(weights.path, threads, interrupt, True, adapters=self.adapters)
            weights.adapters.load(weights.handle, name, self.adapters)


def _checked(name: ModelName, kind: str, converter: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not os.path.exists(path):
        raise LoadError(f"There is no file {path}. Give the path of {kind}'s GGUF file.")
    if path.is_dir() or path.suffix in (".safetensors", ".bin"):
        raise LoadError(f"{path} is not a GGUF file. Make one with llama.cpp's {converter}.")
    if (found := modelfile.describe(path).unfit) != kind:
        raise LoadError(f"{path} is {found or 'a whole model'}, not {kind}. Check the path.")
    return path
