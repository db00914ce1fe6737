"""Lets the MTP head that is built into one installed model draft for others, such as fine-tunes.

llama.cpp would load all of the first model with its head. So the head is copied to a file of its
own in the cache folder, when it is first used.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from pathlib import Path

from localspec_registry import folders, storage
from localspec_registry.errors import ModelFileError, StorageError
from localspec_registry.library import Library, LocalModel
from localspec_registry.metadata import gguf_copy, model_arch, modelfile
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.progress import Report

PREFIX, ORIGIN = "built-in:", "borrowed"
_SOURCE = "source"


def head_of(model: LocalModel) -> LocalModel | None:
    """The model's built-in head, under the name by which it drafts for other models."""
    arch = model_arch.describe(model.path)
    if model.info.unfit or arch.kind != "mtp":
        return None
    info = dataclasses.replace(model.info, size=arch.head_size, unfit=modelfile.HEAD)
    return LocalModel(PREFIX + model.name, model.path, info, ORIGIN, model.repo)


def heads_for(target: LocalModel, library: Library) -> list[LocalModel]:
    """The built-in heads of the other installed models that have the target's shape."""

    def shape(arch: ModelArch) -> tuple[int, ...]:
        return arch.width, arch.layers, arch.vocabulary_size

    own = model_arch.describe(target.path)
    # The other formats in the target's repo have the same head as it has.
    repo = target.repo if own.kind else ""
    alike = [
        model
        for model in library.models
        if model.info.architecture == target.info.architecture and model.path != target.path
        if not (repo and model.repo == repo)
    ]
    archs = model_arch.describe_all(model.path for model in alike)
    same = [
        model
        for model, arch in zip(alike, archs, strict=True)
        if isinstance(arch, ModelArch) and shape(arch) == shape(own)
    ]
    return list(filter(None, map(head_of, same)))


def in_own_file(head: LocalModel, report: Report) -> LocalModel:
    """The head at a path that llama.cpp can load it from. Other heads are there already."""
    if head.origin != ORIGIN:
        return head
    path = _folder_of(head.path) / f"{modelfile.stem(head.path.name)}.gguf"
    if not path.exists():
        delete_unused()
        _copy(head, path, report)
    return dataclasses.replace(head, path=path)


def delete_unused() -> None:
    """Deletes the copies whose models have gone or changed."""
    for note in (folders.cache() / "heads.v1").glob(f"*/{_SOURCE}"):
        with contextlib.suppress(OSError, ModelFileError):
            if _folder_of(Path(os.fsdecode(note.read_bytes()))) == note.parent:
                continue
        # Windows keeps a copy that is loaded, and then its note must stay too.
        with contextlib.suppress(OSError):
            for copy in note.parent.glob("*.gguf"):
                copy.unlink()
            shutil.rmtree(note.parent)


def _folder_of(model: Path) -> Path:
    identity = os.fsencode(model) + repr(modelfile.stamp(model)).encode()
    return folders.cache() / "heads.v1" / hashlib.sha256(identity).hexdigest()[:16]


def _copy(head: LocalModel, path: Path, report: Report) -> None:
    """The head needs the model's embeddings and output matrix too."""
    arch, scratch = model_arch.describe(head.path), path.with_suffix(".part")

    def keeps(tensor: str) -> bool:
        return arch.is_in_mtp(tensor) or not tensor.startswith("blk.")

    from filelock import FileLock  # Its import would slow the start of every command.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # With one name for the partial copy, the next try replaces what a killed process has left.
        with FileLock(path.with_suffix(".lock")):
            # Another process may have made the same copy meanwhile, and loaded it.
            if path.exists():
                return
            try:
                path.with_name(_SOURCE).write_bytes(os.fsencode(head.path))
                keys = gguf_copy.stored_keys(head.path)
                gguf_copy.write(scratch, keys, head.path, head.name, report, keeps)
                storage.replace(scratch, path)
            finally:
                with contextlib.suppress(OSError):
                    scratch.unlink()
    except OSError as error:
        raise StorageError(
            f"Cannot copy the head {head.name} to {path.parent}: {error.strerror}. "
            "Check the disk's free space and permissions."
        ) from error
