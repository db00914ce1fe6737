"""A digest of the files that a batch is answered with, which tells them from any others."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.api import internal
from localspec.options import load_options
from localspec_registry import library
from localspec_registry.metadata import modelfile
from localspec_registry.storage import Cache
from localspec_tui.cli.progress import bars

_DIGESTS = Cache("digests", version=1)
_OLLAMA_LAYERS = ("system", "messages", "template", "prompt", "params")


def fingerprint(model: str, loading: dict[str, Any], images: Sequence[Path], quiet: bool) -> str:
    """A digest of the target, of all that is loaded with it but drafts, and of the images."""
    target = library.resolve(model)
    extra = internal.extra_files.ExtraFiles.of(
        target, load_options({k: v for k, v in loading.items() if k != "draft"})
    )
    paths = [*modelfile.parts(target.path), *extra.adapters, *filter(None, [extra.projector])]
    if manifest := target.source.manifest:
        paths += [path for kind in _OLLAMA_LAYERS for path in manifest.files(kind)]
    digests = [
        *(_digest(path, quiet) for path in paths),
        *(hashlib.sha256(internal.images.read(p)).hexdigest() for p in images),
    ]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]


def _digest(path: Path, quiet: bool) -> str:
    """The file's SHA-256, which is remembered until the file is written or replaced."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        match _DIGESTS.read().get(str(path)):
            case [known, str(digest)] if known == stamp:
                return digest
        hashed = hashlib.sha256()
        with bars(quiet=quiet) as display:
            task = display.add_task("Checking the model's files", total=status.st_size)
            while block := file.read(1 << 22):
                hashed.update(block)
                display.advance(task, len(block))
    _DIGESTS.update({str(path): [stamp, hashed.hexdigest()]})
    return hashed.hexdigest()
