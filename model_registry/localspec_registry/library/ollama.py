"""Reads Ollama's manifests, which list the files that make up one of its models."""

import json
from dataclasses import dataclass
from pathlib import Path

from localspec_registry.library.references import safe_name

# A draft changes only the speed, and Ollama itself ignores `embed`.
_WITHOUT_EFFECT = ("license", "draft", "embed")


@dataclass(frozen=True)
class Manifest:
    """One Ollama model: its weights, and the kind and file of each layer that affects replies."""

    model: Path
    layers: tuple[tuple[str, Path], ...]
    config: Path | None

    @classmethod
    def read(cls, path: Path, blobs: Path) -> "Manifest | None":
        """None if it is damaged or has no GGUF model. Raises an `OSError`."""
        try:
            stored = json.loads(path.read_bytes())
            layers = [
                (layer["mediaType"].rpartition(".")[2], _blob(blobs, layer["digest"]))
                for layer in stored["layers"]
            ]
            config = (stored.get("config") or {}).get("digest")
            _, model = layers.pop([kind for kind, _ in layers].index("model"))
            others = tuple(layer for layer in layers if layer[0] not in _WITHOUT_EFFECT)
            return cls(model, others, _blob(blobs, config) if config else None)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None

    def files(self, *kinds: str) -> list[Path]:
        return [path for kind, path in self.layers if kind in kinds]


def _blob(blobs: Path, digest: str) -> Path:
    return blobs / safe_name(digest.replace(":", "-"))
