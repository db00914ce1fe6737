"""Reads `catalog.toml`, the list of models that can be pulled by a short name."""

import functools
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from localspec_registry.metadata import modelfile

# The models to offer first, from the best to the smallest. The order is model-labelled.
STARTERS = (
    "qwen3.8:27b-q4_k_m",
    "qwen3.6:35b-a3b-q4_k_m",
    "qwen3.8:27b-q3_k_xl",
    "qwen3.8:27b-q2_k_xl",
    "gemma4:26b-a4b-q4_0",
    "qwen3.5:9b-q4_k_m",
    "qwen3.5:4b-q4_k_m",
    "qwen3.5:2b-q4_k_m",
    "smollm2:360m-q8_0",
)
# A quick download, and the model that localspec has been measured on.
SMALL_STARTER = "smollm2"
# Bits a weight, with the tensors that llama.cpp keeps finer; for files of unknown size.
_BITS = {"f16": 16.0, "q8_0": 8.5, "q4_k_m": 5.2, "q4_0": 4.9}

Purpose = Literal["text", "embedding", "reranking"]


@dataclass(frozen=True)
class Entry:
    """One file of the catalog. `repo` publishes it, `source` has its safetensors, or both.

    `fallbacks` are other files that can take its name. A head has its kind in place of a `quant`.
    `catalog.toml` explains the other fields.
    """

    family: str
    scale: str
    quant: str
    size: int
    licence: str
    draft: str | None
    vocabulary_size: int
    vocabulary_key: str | None
    repo: str
    file: str
    revision: str
    sha256: str
    source: str
    architecture: str
    active_share: float
    projector: bool
    checked: bool
    description: str
    capabilities: tuple[str, ...]
    kind: Purpose
    aliases: tuple[str, ...]
    fallbacks: tuple["Entry", ...] = ()
    heads: tuple["Entry", ...] = ()
    built_in_head: bool = False
    second_head: bool = False
    is_head: bool = False

    @property
    def model(self) -> str:
        """The name that all formats of the same weights share."""
        return f"{self.family}:{self.scale}"

    @property
    def name(self) -> str:
        return f"{self.model}-{self.quant}"

    @property
    def drafter(self) -> str | None:
        """The name of the draft that `pull` tries first."""
        if self.built_in_head:
            return "built-in"
        return self.heads[0].name if self.heads else self.draft

    @property
    def drafters(self) -> list[str]:
        """The names of the drafts that `pull` installs if it finds them."""
        second = [self.heads[0].name] if self.second_head else []
        return [self.drafter, *second] if self.drafter else []

    @property
    def pair_size(self) -> int:
        return self.size + sum(entry.size for name in self.drafters for entry in find(name)[:1])


@functools.cache
def entries() -> tuple[Entry, ...]:
    """All entries. A family's default scale comes first, and so does a scale's default quant."""
    families = tomllib.loads(Path(__file__).with_name("catalog.toml").read_text("utf-8"))
    found: list[Entry] = []
    heads: dict[str, Entry] = {}
    for family, shared in families.items():
        for scale, model in shared["models"].items():
            found += _entries_of(family, scale, shared | model, heads)
    return tuple(found)


def _entries_of(
    family: str, scale: str, model: dict[str, Any], known_heads: dict[str, Entry]
) -> Iterator[Entry]:
    """A model's entries. Its heads join `known_heads`, for the fine-tunes that come after it."""

    def entry(quant: str, file: dict[str, Any], **more: Any) -> Entry:
        return Entry(
            family=family,
            scale=scale,
            quant=quant,
            size=file.get("bytes") or int(model["parameters"] * _BITS[quant] / 8),
            licence=model["licence"],
            draft=model.get("draft"),
            vocabulary_size=model.get("vocabulary_size", 0),
            vocabulary_key=model.get("vocabulary_key"),
            repo=file.get("repo", ""),
            file=file.get("file", ""),
            revision=file.get("revision", ""),
            sha256=file.get("sha256", ""),
            source=model.get("source", ""),
            architecture=model["architecture"],
            active_share=model.get("active_share", 1.0),
            projector=model.get("projector", False),
            checked=file.get("checked", False),
            description=model["description"],
            capabilities=tuple(model.get("capabilities", ())),
            kind=model.get("kind", "text"),
            aliases=tuple(dict.fromkeys(aliases)),
            built_in_head=file.get("built_in_head", False),
            second_head=file.get("second_head", False),
            **more,
        )

    size = scale.partition("-")[0]
    aliases = [alias.format(scale=scale, size=size) for alias in model.get("aliases", ())]
    heads = tuple(entry(kind, file, is_head=True) for kind, file in model.get("heads", {}).items())
    known_heads.update({head.name: head for head in heads})
    heads += tuple(known_heads[name] for name in model.get("base_heads", ()))
    for quant, files in model["files"].items():
        first, *others = files if isinstance(files, list) else [files]
        fallbacks = tuple(entry(quant, file) for file in others)
        yield entry(quant, first, fallbacks=fallbacks, heads=heads)


def find(name: str) -> list[Entry]:
    """The entries that a name may mean, the default first. Ollama's spellings count too."""
    name = re.sub("-fp16$", "-f16", name.lower().removesuffix(":latest"))
    return list(_by_name().get(name, ()))


@functools.cache
def _by_name() -> dict[str, list[Entry]]:
    """A family means its default scale. No alias takes the name of a head."""
    names: dict[str, list[Entry]] = {}
    for entry in entries():
        for model in dict.fromkeys((entry.model, *entry.aliases)):
            names[f"{model}-{entry.quant}"] = [entry]
            names.setdefault(model, []).append(entry)
            names.setdefault(model.partition(":")[0], names[model])
    return names | {head.name: [head] for entry in entries() for head in entry.heads}


def published_as(repo: str, file: str) -> Entry | None:
    every = (each for entry in entries() for each in (entry, *entry.fallbacks, *entry.heads))
    return next((e for e in every if e.file == file and e.repo.lower() == repo.lower()), None)


def named_in(file: str) -> Entry | None:
    """The model with heads whose name is part of a file's, as in another publisher's copy."""
    subject = modelfile.subject(file)
    names = {
        modelfile.subject(each.file): entry
        for entry in entries()
        if entry.heads
        for each in (entry, *entry.heads)
        if each.family == entry.family
    }
    return names.get(max((name for name in names if name in subject), key=len, default=""))


def drafts() -> list[Entry]:
    names = dict.fromkeys(entry.draft for entry in entries() if entry.draft)
    return [find(name)[0] for name in names]


def suggest(name: str, others: Iterable[str] = ()) -> str:
    """A sentence that names the nearest known model, with a leading space; or nothing."""
    import difflib

    known = [*others]
    for entry in entries():
        known += [entry.family, entry.model, entry.name]
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
