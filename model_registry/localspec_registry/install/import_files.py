"""Adds files that are already on this machine to the library."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from localspec_registry import library, pairing
from localspec_registry.errors import (
    ConversionError,
    LocalspecError,
    ModelFileError,
    ModelNotFoundError,
)
from localspec_registry.library import LocalModel, catalog, discovery, index
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.modelfile import EMBEDDER, HEAD, PROJECTOR, ModelInfo
from localspec_registry.progress import Progress, Report

if TYPE_CHECKING:
    from localspec_registry.convert import Quantiser


def import_path(
    path: Path,
    quant: str,
    report: Report,
    quantise: "Quantiser",
    target: str | None = None,
    name: str | None = None,
) -> list[LocalModel]:
    """Registers a GGUF file or a folder of them where they lie, or converts safetensors.

    `target` names the model that a head in safetensors is for, if that is not plain from its shape.
    `name` is for the one model that is imported, in place of its file's or folder's name.
    """

    def skip(reason: object) -> None:
        report(Progress("note", f"Skipped: {reason}"))

    path = Path(os.path.expanduser(path)).absolute()
    name = None if name is None else _checked_name(name)
    files = []
    if path.is_dir():
        files = discovery.gguf_files(path, lambda error: skip(library.unreadable(error).problem))
    if path.is_dir() and not files and any(path.glob("*.safetensors")):
        from localspec_registry.install.installer import install_folder

        model = library.resolve(target) if target else None
        return [install_folder(path, quant.lower(), report, quantise, model, name)]
    if target:
        raise ConversionError(
            "--target is only for a folder of safetensors with no GGUF file in it. "
            f"Import {path} without it, and name the head with --draft when you load {target}."
        )
    if not path.is_dir():
        file = modelfile.parts(path)[0]
        if refusal := _refusal(file, modelfile.describe(file)):
            raise refusal
        return _register([file], name)
    accepted = []
    for file, info in zip(files, modelfile.describe_all(files), strict=True):
        if not (refusal := _refusal(file, info)):
            accepted.append(file)
        elif isinstance(info, ModelFileError) or info.unfit != PROJECTOR:
            skip(refusal)
    if not accepted:
        raise ModelNotFoundError(f"{path} holds no usable .gguf or .safetensors model. Check it.")
    if name and len(accepted) > 1:
        raise LocalspecError(
            f"{path} holds {len(accepted)} models, and --name is for one. Import one of its files."
        )
    return _register(accepted, name)


def _checked_name(typed: str) -> str:
    """The name in lower case, unless it could also mean a path, a repo or another model."""
    name = typed.strip().lower().removesuffix(":latest")
    if not re.fullmatch(r"\w[\w.+-]{0,63}(:\w[\w.+-]{0,63})?", name) or name.endswith(".gguf"):
        raise LocalspecError(
            f"{typed!r:.80} cannot be a model's name. Use NAME or NAME:TAG, each of up to 64 "
            "letters, digits, dots and hyphens, and no .gguf at the end."
        )
    listed = catalog.find(name)
    if listed or name.partition(":")[0] in ("auto", "none", pairing.BUILT_IN):
        meaning = f"the catalog's {listed[0].name}" if listed else "a choice of draft"
        raise LocalspecError(f"{name} already means {meaning}. Choose another name.")
    return name


def _refusal(path: Path, info: ModelInfo | ModelFileError) -> ModelFileError | None:
    if isinstance(info, ModelFileError):
        return info
    if info.unfit in ("", HEAD, EMBEDDER):
        return None
    advice = "Put it beside its model, and import that" if info.unfit == PROJECTOR else ""
    return ModelFileError(
        f"{path} is {info.unfit}, which cannot write text. {advice or 'Import a model instead'}."
    )


def _register(paths: list[Path], wanted: str | None) -> list[LocalModel]:
    """Adds the files to the index. Names are chosen under its lock, in case of another import."""
    names = []
    with index.editing() as records:
        known = {os.path.realpath(record.location): name for name, record in records.items()}
        # The name of a file that has gone is free, so importing a moved file fixes its entry.
        taken = {name for name, record in records.items() if os.path.exists(record.location)}
        for path in paths:
            name = known.get(os.path.realpath(path))
            if wanted and wanted != name:
                if wanted in taken:
                    raise library.name_taken(wanted)
                if name and records.pop(name).origin in index.OWNED:
                    raise LocalspecError(
                        f"{path} is localspec's own file of {name}, and keeps that name. "
                        "For a name of your own, save a preset."
                    )
                records[name := wanted] = index.LibraryEntry.of(path, "imported")
            elif name is None or records[name].origin not in index.OWNED:
                name = name or library.unused_name([modelfile.stem(path.name).lower()], taken)
                records[name] = index.LibraryEntry.of(path, "imported")
            taken.add(name)
            names.append(name)
    installed = library.scan()
    return [installed.find(name) or library.resolve(name, installed) for name in names]
