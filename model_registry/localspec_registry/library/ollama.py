"""Ollama's manifests, which list the files that make up one of its models."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from localspec_registry.library.references import safe_name
from localspec_registry.metadata.modelfile import ModelInfo

# A draft changes only the speed, and Ollama itself ignores `embed`.
_WITHOUT_EFFECT = ("license", "draft", "embed")


@dataclass(frozen=True)
class Manifest:
    """`layers` are the kind and the file of all that bears on replies, but the `model` itself."""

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

    @property
    def variant(self) -> str:
        """Tells apart the models that share their weights. Empty for the weights alone."""
        names = [(kind, path.name) for kind, path in self.layers]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest() if names else ""


@dataclass(frozen=True)
class VariantInfo(ModelInfo):
    """Those of weights under a manifest, which differ from those under any other."""

    variant: str


def _blob(blobs: Path, digest: str) -> Path:
    return blobs / safe_name(digest.replace(":", "-"))
