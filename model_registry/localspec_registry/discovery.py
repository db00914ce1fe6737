"""GGUF files that other programs keep, to be used where they lie."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from localspec_registry import modelfile
from localspec_registry.references import name_for


class Found(NamedTuple):
    name: str
    path: Path
    origin: str
    repo: str = ""


def discover() -> Iterator[Found]:
    yield from _hub_cache()
    llama_cache = _setting("LLAMA_CACHE", platformdirs.user_cache_path("llama.cpp", False))
    for path in gguf_files(llama_cache):
        yield Found(modelfile.stem(path.name).lower(), path, "llama.cpp")
    for folder in (".lmstudio/models", ".cache/lm-studio/models"):
        root = Path.home() / folder
        for path in gguf_files(root):
            repo = "/".join(path.relative_to(root).parent.parts[:2]) or "lmstudio"
            yield Found(name_for(repo, path.name), path, "LM Studio", repo)
    yield from _ollama()


def gguf_files(folder: Path) -> list[Path]:
    """The first part of each model below a folder, even where that part is missing."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted({modelfile.parts(path)[0] for path in paths if path.suffix.lower() == ".gguf"})


def hub_cache_folder() -> Path:
    home = _setting("HF_HOME", _setting("XDG_CACHE_HOME", Path.home() / ".cache") / "huggingface")
    return _setting("HF_HUB_CACHE", home / "hub")


def _hub_cache() -> Iterator[Found]:
    for folder in sorted(hub_cache_folder().glob("models--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        for path in gguf_files(folder / "snapshots"):
            yield Found(name_for(repo, path.name), path, "hub cache", repo)


def _ollama() -> Iterator[Found]:
    root = _setting("OLLAMA_MODELS", Path.home() / ".ollama/models")
    for manifest in sorted(root.glob("manifests/*/*/*/*")):
        try:
            digests = [
                layer["digest"]
                for layer in json.loads(manifest.read_bytes())["layers"]
                if layer["mediaType"] == "application/vnd.ollama.image.model"
                and re.fullmatch(r"sha256:[0-9a-f]+", layer["digest"])
            ]
        except (OSError, ValueError, KeyError, TypeError):
            continue
        name = f"ollama/{manifest.parent.name}:{manifest.name}".lower()
        for digest in digests:
            yield Found(name, root / "blobs" / digest.replace(":", "-"), "Ollama")


def _setting(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
