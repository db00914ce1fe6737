"""Describes a GGUF file on disk, from its name and its header, which is read once and cached."""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from localspec_registry.errors import ModelFileError
from localspec_registry.metadata.header import Header, read_header
from localspec_registry.metadata.vocabulary import Vocabulary
from localspec_registry.storage import Cache

HEAD, PROJECTOR, EMBEDDER = "a draft head", "a multimodal projector", "an embedding model"

# Words by which publishers name the files beside a model. Whole models have them too.
SIDECAR = re.compile(r"(?i)mmproj|imatrix|mtp|assistant|draft|dflash2?|dspark|eagle-?3?")

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_QUANT = re.compile(r"(?<![a-z0-9])((?:i|t)?q\d(?:_[a-z0-9]{1,3})*|b?f16|f32|mxfp4)(?![a-z0-9])")
_RANK_POOLING = 4
HEAD_ARCHITECTURE = re.compile(r"eagle|dflash|mtp|assistant")
EMBEDDER_ARCHITECTURE = re.compile(r"bert|embed|encoder")

T = TypeVar("T")


@dataclass(frozen=True)
class ModelInfo:
    """A summary of a GGUF file's header. Its fields are the keys in its cache.

    `unfit` is empty for a model that generates text. Otherwise it says what the file is instead,
    such as `HEAD` or `PROJECTOR`. A reranker is an `EMBEDDER` that `ranks`.
    """

    size: int
    parameters: int
    architecture: str
    title: str
    trained_context: int
    vocabulary_size: int
    vocabulary_key: str
    vocabulary_checksum: str
    unfit: str
    ranks: bool = False

    def context_or(self, default: int) -> int:
        """The trained context, or `default` where the header's value is too small to be true."""
        return self.trained_context if self.trained_context > 1 else default

    @classmethod
    def of(cls, headers: list[Header], size: int) -> "ModelInfo":
        """`headers` are those of the model's parts, in order."""
        first = headers[0]
        vocabulary = Vocabulary.of(first)
        architecture = first.text("general.architecture")
        unfit = _unfit(headers, architecture, vocabulary)
        return cls(
            size=size,
            parameters=sum(math.prod(tensor.shape) for part in headers for tensor in part.tensors),
            architecture=architecture,
            title=first.text("general.name")[:200],
            trained_context=first.number(f"{architecture}.context_length"),
            vocabulary_size=len(vocabulary.tokens),
            vocabulary_key=vocabulary.key(),
            vocabulary_checksum=vocabulary.checksum(),
            unfit=unfit,
            ranks=unfit == EMBEDDER and _ranks(headers, architecture),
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
    """The number of words in a file's name that suggest a head or a projector, such as `mtp`."""
    return len(SIDECAR.findall(name))


def subject(name: str) -> str:
    """The model's name in a file's name, without its quantisation and its sidecar words."""
    words = _QUANT.sub("", stem(name.rpartition("/")[2]).lower().replace("fp16", "f16"))
    words = re.sub(r"(?<![a-z0-9])(model|projector|ud)(?![a-z0-9])", "", SIDECAR.sub("", words))
    return re.sub(r"[\W_]", "", words)


def stamp(path: Path) -> list[int]:
    """The total size and the latest modification time of the model's parts."""
    try:
        stats = [part.stat() for part in parts(path)]
    except PermissionError as error:
        raise ModelFileError(f"{error.filename} may not be read. Check its permissions.") from error
    except OSError as error:
        raise ModelFileError(
            f"{error.filename} is missing. Put it back, or pull or import the model again."
        ) from error
    return [sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)]


def headers_of(path: Path) -> list[Header]:
    return [read_header(part) for part in parts(path)]


class HeaderCache(Generic[T]):
    """A cache of one flat dataclass for each file, which `read` makes again if the file changes."""

    def __init__(self, name: str, kind: type[T], read: Callable[[Path], T]) -> None:
        self._cache, self._kind, self._read = Cache(name, version=1), kind, read
        self._entries: dict[str, Any] = {}

    def get(self, path: Path) -> T:
        [result] = self.get_all([path])
        if isinstance(result, ModelFileError):
            raise result
        return result

    def get_all(self, paths: Iterable[Path]) -> list[T | ModelFileError]:
        """The result or the error for each file, with at most one read and one write of the cache.

        That has an entry for every model, so what has been read of it is remembered.
        """
        learned, has_read = {}, False
        results: list[T | ModelFileError] = []
        for path in paths:
            try:
                current = stamp(path)
                if not (result := self._known(path, current)) and not has_read:
                    self._entries, has_read = self._cache.read(), True
                    result = self._known(path, current)
                if not result:
                    result = self._read(path)
                    learned[str(path)] = self._entries[str(path)] = [current, vars(result)]
                results.append(result)
            except ModelFileError as error:
                results.append(error)
        if learned:
            self._cache.update(learned, keep=os.path.exists)
        return results

    def _known(self, path: Path, current: list[int]) -> T | None:
        keys = self._kind.__annotations__.keys()
        match self._entries.get(str(path)):
            case [stored, dict(fields)] if stored == current and fields.keys() == keys:
                return self._kind(**fields)
        return None


_CACHE = HeaderCache("headers", ModelInfo, lambda p: ModelInfo.of(headers_of(p), stamp(p)[0]))
describe, describe_all = _CACHE.get, _CACHE.get_all


def _ranks(headers: list[Header], architecture: str) -> bool:
    """llama.cpp's converter states no pooling for an encoder that has a classifier."""
    pooling = headers[0].number(f"{architecture}.pooling_type")
    classifies = any(tensor.name.startswith("cls.") for part in headers for tensor in part.tensors)
    return pooling == _RANK_POOLING or (classifies and not pooling)


def _unfit(headers: list[Header], architecture: str, vocabulary: Vocabulary) -> str:
    first = headers[0]
    names = {tensor.name for part in headers for tensor in part.tensors}
    if architecture == "clip" or first.text("general.type") in ("mmproj", "projector"):
        return PROJECTOR
    if first.text("general.type") == "adapter":
        return "an adapter"
    # An MTP head that is shipped alone keeps its place after the model's own layers.
    headless = any(".nextn." in name for name in names) and not any(
        name.startswith("blk.0.") and ".nextn." not in name for name in names
    )
    if HEAD_ARCHITECTURE.search(architecture) or headless:
        return HEAD
    if (
        EMBEDDER_ARCHITECTURE.search(architecture)
        or first.number(f"{architecture}.pooling_type") > 0
        or not first.number(f"{architecture}.attention.causal", default=1)
    ):
        return EMBEDDER
    if not names or not vocabulary.tokens:
        return "a file without weights or without a vocabulary"
    return ""
