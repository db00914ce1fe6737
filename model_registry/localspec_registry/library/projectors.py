"""Finds the multimodal projector that belongs to a model."""

import contextlib
import os
import re
from pathlib import Path

from localspec_registry.errors import ModelFileError
from localspec_registry.library import LocalModel
from localspec_registry.metadata import model_arch, modelfile

_NAMED = re.compile(r"(?i).*(mmproj|projector).*\.gguf")
# Coarser projectors misread images, and F32 gains nothing.
_PREFERRED = ("f16", "bf16", "q8_0", "f32")


def find(model: LocalModel) -> Path | None:
    """The projector that Ollama names for the model, or else a matching one in its folder."""
    if manifest := model.source.manifest:
        return next(iter(manifest.files("projector")), None)
    if model.info.unfit:
        return None
    # A repo may have its models in folders, and their projector above those.
    for folder in model.path.parents[: 1 if model.owned else 1 + model.source.file.count("/")]:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        for name in best_first(names, model.path.name):
            with contextlib.suppress(ModelFileError):
                if _belongs(folder / name, model, names):
                    return folder / name
    return None


def best_first(names: list[str], model: str) -> list[str]:
    """The files that are named as projectors, and not as those of another model in the list."""
    if not (named := [name for name in names if _NAMED.fullmatch(name)]):
        return []
    ours = modelfile.subject(model)
    others = {modelfile.subject(name) for name in _models(names)} - {ours, ""}

    def rank(name: str) -> tuple[bool, int, str]:
        place = [*_PREFERRED, quant := modelfile.quant(name)].index(quant)
        return modelfile.subject(name) != ours, place, name

    return sorted((name for name in named if modelfile.subject(name) not in others), key=rank)


def _models(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf") and not _NAMED.fullmatch(name)]


def _belongs(path: Path, model: LocalModel, beside: list[str]) -> bool:
    if modelfile.describe(path).unfit != modelfile.PROJECTOR:
        return False
    ours, theirs = modelfile.subject(model.path.name), modelfile.subject(path.name)
    if model.owned or (theirs and theirs == ours):
        return True
    width = model_arch.describe(path).target_width
    if width != model_arch.describe(model.path).width:
        return False
    if model.repo or theirs:
        return bool(model.repo) or theirs in ours
    # Its name tells nothing, so no other model in the folder may have a claim to it.
    others = [path.with_name(name) for name in _models(beside) if modelfile.subject(name) != ours]
    return not any(
        isinstance(other, model_arch.ModelArch) and other.width == width and not other.kind
        for other in model_arch.describe_all(others)
    )
