"""Finds the files that are loaded with a target: LoRA adapters, a projector, Ollama's layers."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from localspec.backend.model import preflight
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import LoadError
from localspec.interrupt import Interrupt
from localspec.loading import ollama
from localspec.options import LoadOptions
from localspec.text.input.chat_defaults import ChatDefaults
from localspec_registry.library import LocalModel, ModelName, projectors
from localspec_registry.metadata import modelfile


@dataclass(frozen=True)
class ExtraFiles:
    """A target's adapters, projector and chat defaults. `notes` name Ollama's unused layers."""

    adapters: tuple[Path, ...] = ()
    projector: Path | None = None
    defaults: ChatDefaults = field(default_factory=ChatDefaults)
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, target: LocalModel, options: LoadOptions) -> "ExtraFiles":
        lora, named = options["lora"], options["projector"]
        adapters = [lora] if isinstance(lora, str | os.PathLike) else lora or ()
        defaults, notes = ChatDefaults(), list[str]()
        if manifest := target.source.manifest:
            adapters = [*manifest.files("adapter"), *adapters]
            defaults, notes = ollama.read_defaults(target.name, manifest)
        return cls(
            tuple(_checked(each, "an adapter", "convert_lora_to_gguf.py") for each in adapters),
            projectors.find(target)
            if named is None
            else _checked(named, modelfile.PROJECTOR, "convert_hf_to_gguf.py --mmproj"),
            defaults,
            tuple(notes),
        )

    def adapt(self, weights: LlamaModel, name: str, threads: int, interrupt: Interrupt) -> None:
        """Applies the LoRA adapters to the loaded weights."""
        if self.adapters:
            preflight.check_loadable(weights.path, threads, interrupt, True, adapters=self.adapters)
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
