"""What a GGUF model on disk is, read from its header once and then remembered."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from localspec_registry.errors import ModelFileError
from localspec_registry.metadata.header import Header, read_header
from localspec_registry.metadata.vocabulary import Vocabulary
from localspec_registry.storage import Cache

HEAD, PROJECTOR, EMBEDDER = "a draft head", "a multimodal projector", "an embedding model"

# Words by which publishers name the files beside a model. Whole models have them too.
SIDECAR = re.compile(r"(?i)mmproj|imatrix|mtp|assistant|draft|dflash2?|dspark|eagle-?3?")

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_QUANT = re.compile(r"(?<![a-z0-9])((?:i|t)?q\d(?:_[a-z0-9]{1,3})*|b?f16|f32|mxfp4)(?![a-z0-9])")
_HEAD = re.compile(r"eagle|dflash|mtp|assistant")
_INFO_CACHE = Cache("headers", version=1)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelInfo:
    """`unfit` says what the file is, if it cannot generate text alone."""

    size: int
    parameters: int
    architecture: str
    title: str
    trained_context: int
    vocabulary_size: int
    vocabulary_key: str
    vocabulary_checksum: str
    unfit: str

    def context_or(self, default: int) -> int:
        """The trained context, or `default` where the header's value is too small to be true."""
        return self.trained_context if self.trained_context > 1 else default

    @classmethod
    def of(cls, headers: list[Header], size: int) -> "ModelInfo":
        """`headers` are those of the model's parts, in order."""
        first = headers[0]
        vocabulary = Vocabulary.of(first)
        architecture = first.text("general.architecture")
        return cls(
            size=size,
            parameters=sum(math.prod(tensor.shape) for part in headers for tensor in part.tensors),
            architecture=architecture,
            title=first.text("general.name")[:200],
            trained_context=first.number(f"{architecture}.context_length"),
            vocabulary_size=len(vocabulary.tokens),
            vocabulary_key=vocabulary.key(),
            vocabulary_checksum=vocabulary.checksum(),
            unfit=_unfit(headers, architecture, vocabulary),
        )


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that `name` is a part of."""
    if not (split := _PART.fullmatch(name)) or not int(split[3]):
        return [name]
    return [f"{split[1]}-{n:05}-of-{split[3]}.gguf" for n in range(1, int(split[3]) + 1)]


def parts(path: Path) -> list[Path]:
    return [path.parent / name for name in part_names(path.name)]


def stem(name: str) -> str:
    """A file's name without its part number and extension."""
    split = _PART.fullmatch(name)
    return split[1] if split else re.sub(r"(?i)\.gguf$", "", name)


def quant(name: str) -> str:
    """The quantisation that a file's name or folder states, or failing that its whole stem."""
    lowered = stem(name).lower()
    found = _QUANT.findall(lowered.replace("fp16", "f16"))
    return found[-1] if found else lowered.rpartition("/")[2]


def sidecar_words(name: str) -> int:
    """How many of its words suggest that the file is not the model itself."""
    return len(SIDECAR.findall(name))


def subject(name: str) -> str:
    """The model that a file's name speaks of, whatever its quantisation and its role."""
    words = _QUANT.sub("", stem(name.rpartition("/")[2]).lower().replace("fp16", "f16"))
    words = re.sub(r"(?<![a-z0-9])(model|projector|ud)(?![a-z0-9])", "", SIDECAR.sub("", words))
    return re.sub(r"[\W_]", "", words)


def stamp(path: Path) -> list[int]:
    """Changes whenever one of the model's parts does."""
    try:
        stats = [part.stat() for part in parts(path)]
    except PermissionError as error:
        raise ModelFileError(f"{error.filename} may not be read. Check its permissions.") from error
    except OSError as error:
        raise ModelFileError(
            f"{error.filename} is missing. Put it back, or pull or import the model again."
        ) from error
    return [sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)]


def describe(path: Path) -> ModelInfo:
    info = describe_all([path])[0]
    if isinstance(info, ModelFileError):
        raise info
    return info


def describe_all(paths: Iterable[Path]) -> list[ModelInfo | ModelFileError]:
    return cached(
        _INFO_CACHE, ModelInfo, lambda path: ModelInfo.of(headers_of(path), stamp(path)[0]), paths
    )


def headers_of(path: Path) -> list[Header]:
    return [read_header(part) for part in parts(path)]


def cached(
    cache: Cache, kind: type[T], read: Callable[[Path], T], paths: Iterable[Path]
) -> list[T | ModelFileError]:
    """What `read` makes of each file: a flat dataclass, which is kept until the file changes."""
    known, learned = cache.read(), {}
    results: list[T | ModelFileError] = []
    for path in paths:
        try:
            current = stamp(path)
            match known.get(str(path)):
                case [stored, dict(fields)] if (
                    stored == current and fields.keys() == kind.__annotations__.keys()
                ):
                    results.append(kind(**fields))
                case _:
                    results.append(read(path))
                    learned[str(path)] = [current, vars(results[-1])]
        except ModelFileError as error:
            results.append(error)
    if learned:
        cache.update(learned)
    return results


def _unfit(headers: list[Header], architecture: str, vocabulary: Vocabulary) -> str:
    first = headers[0]
    names = {tensor.name for part in headers for tensor in part.tensors}
    if architecture == "clip" or first.text("general.type") in ("mmproj", "projector"):
        return PROJECTOR
    if first.text("general.type") == "adapter":
        return "an adapter"
    # A next-token head that is shipped alone keeps its place after the model's own layers.
    headless = any(".nextn." in name for name in names) and not any(
        name.startswith("blk.0.") and ".nextn." not in name for name in names
    )
    if _HEAD.search(architecture) or headless:
        return HEAD
    if (
        re.search("bert|embed|encoder", architecture)
        or first.number(f"{architecture}.pooling_type") > 0
        or not first.number(f"{architecture}.attention.causal", default=1)
    ):
        return EMBEDDER
    if not names or not vocabulary.tokens:
        return "a file without weights or without a vocabulary"
    return ""
