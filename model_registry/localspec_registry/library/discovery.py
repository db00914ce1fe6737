"""Finds the GGUF files of the hub's cache, llama.cpp, LM Studio and Ollama, to use in place."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from localspec_registry.library.ollama import Manifest
from localspec_registry.library.references import HubReference, names_for, safe_name
from localspec_registry.metadata import modelfile

# Where Ollama's service keeps its models on Linux: from its own installer, and from distributions.
OLLAMA_SERVICES = (
    Path("/usr/share/ollama/.ollama/models"),
    Path("/var/lib/ollama/.ollama/models"),
    Path("/var/lib/ollama/models"),
    Path("/var/lib/ollama"),
)

Refused = Callable[[OSError], object]
"""A callback for each folder that may not be read."""


class ModelSource(NamedTuple):
    """A model's file, and the program or the repo that it came from.

    The model gets the first of `names` that is free. Empty `revisions` match any revision.
    `pointer` is the other program's file that says which weights its name means, or else the folder
    in which that would appear.
    """

    names: list[str]
    path: Path
    origin: str
    repo: str = ""
    file: str = ""
    revisions: tuple[str, ...] = ()
    manifest: Manifest | None = None
    pointer: Path | None = None

    @property
    def variant(self) -> tuple[tuple[str, str], ...]:
        """The layers that tell apart Ollama's models with the same weights. Others have none."""
        layers = self.manifest.layers if self.manifest else ()
        return tuple((kind, path.name) for kind, path in layers)

    def is_from(self, link: HubReference) -> bool:
        """Whether this is the linked file. Without a recorded `file`, the local name decides."""
        if link.repo.lower() != self.repo.lower():
            return False
        file = modelfile.part_names(link.file or "")[0]
        same = file == self.file if self.file else safe_name(file.split("/")[-1]) == self.path.name
        return same and (link.revision in self.revisions or not self.revisions)


def discover(refused: Refused) -> Iterator[ModelSource]:
    yield from _hub_cache(refused)
    llama_cache = _path_variable("LLAMA_CACHE", platformdirs.user_cache_path("llama.cpp", False))
    for path in gguf_files(llama_cache, refused):
        yield ModelSource([modelfile.stem(path.name).lower()], path, "llama.cpp")
    for folder in (".lmstudio/models", ".cache/lm-studio/models"):
        root = Path.home() / folder
        # Of the files that share a tag, the one with the shortest name gets it.
        for path in sorted(gguf_files(root, refused), key=lambda path: len(str(path))):
            *folders, name = path.relative_to(root).parts
            repo, file = "/".join(folders[:2]) or "lmstudio", "/".join([*folders[2:], name])
            yield ModelSource(names_for(repo, file), path, "LM Studio", repo, file)
    own = _path_variable("OLLAMA_MODELS", Path.home() / ".ollama/models")
    for root in [own] if os.environ.get("OLLAMA_MODELS") else [own, *OLLAMA_SERVICES]:
        yield from _ollama(root, refused)


def gguf_files(folder: Path, refused: Refused) -> list[Path]:
    """The first part of each model below a folder, even where that part is missing."""
    files = [path for path in _files(folder, refused) if path.suffix.lower() == ".gguf"]
    once: dict[str, Path] = {}
    for path in sorted({modelfile.parts(path)[0] for path in files}, key=_links_last):
        once.setdefault(os.path.realpath(path), path)
    return sorted(once.values())


def hub_cache_folder() -> Path:
    home = _path_variable(
        "HF_HOME", _path_variable("XDG_CACHE_HOME", Path.home() / ".cache") / "huggingface"
    )
    return _path_variable("HF_HUB_CACHE", home / "hub")


def _files(folder: Path, refused: Refused) -> Iterator[Path]:
    """Follows links, enters each folder once, and passes over links that lead nowhere."""

    def failed(error: OSError) -> None:
        if isinstance(error, PermissionError):
            refused(error)

    entered = set[str]()
    for parent, folders, names in os.walk(folder, onerror=failed, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders.sort(key=lambda name: _links_last(Path(parent, name)))
        yield from filter(os.path.exists, (Path(parent, name) for name in names))


def _links_last(path: Path) -> tuple[bool, Path]:
    return os.path.islink(path), path


def _hub_cache(refused: Refused) -> Iterator[ModelSource]:
    for folder in sorted(hub_cache_folder().glob("models--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        refs = {}
        for ref in _files(folder / "refs", refused):
            with contextlib.suppress(OSError, ValueError):
                name = ref.relative_to(folder / "refs").as_posix()
                refs[name] = ref.read_text("utf-8", "replace").strip()
        snapshots = [path for path in folder.glob("snapshots/*") if os.path.isdir(path)]
        snapshots.sort(key=lambda path: (path.name != refs.get("main"), -path.stat().st_mtime))
        files = [(each, path) for each in snapshots for path in gguf_files(each, refused)]
        # A tag means the shortest name in the current snapshot, before any in an older one.
        files.sort(
            key=lambda at: (at[0].name != refs.get("main"), len(str(at[1].relative_to(at[0]))))
        )
        current = set[str]()
        for snapshot, path in files:
            file, commit = path.relative_to(snapshot).as_posix(), snapshot.name
            revisions = [commit, *(ref for ref in refs if refs[ref] == commit)]
            names = names_for(repo, file, commit if file in current else "main")
            revisions += [] if file in current else ["main"]
            current.add(file)
            main = folder / "refs/main" if "main" in refs else folder
            yield ModelSource(names, path, "hub cache", repo, file, tuple(revisions), pointer=main)


def _ollama(root: Path, refused: Refused) -> Iterator[ModelSource]:
    manifests = sorted(_files(root / "manifests", refused))
    for path in sorted(manifests, key=lambda path: path.parent.parent.name != "library"):
        try:
            manifest = Manifest.read(path, root / "blobs")
        except PermissionError as error:
            refused(error)
            continue
        except OSError:
            continue
        owner, model, tag = (part.lower() for part in path.parts[-3:])
        names = [f"ollama/{model}:{tag}", f"ollama/{owner}/{model}:{tag}"]
        if manifest:
            yield ModelSource(names, manifest.model, "Ollama", manifest=manifest, pointer=path)


def _path_variable(variable: str, default: Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default)).absolute()
