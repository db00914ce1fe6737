"""Reads `catalog.toml`, the list of models that can be pulled by a short name."""

import functools
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STARTER = "smollm2"
# Bits a weight, with the tensors that llama.cpp keeps finer; for files of unknown size.
_BITS = {"f16": 16.0, "q8_0": 8.5, "q4_k_m": 5.2, "q4_0": 4.9}


@dataclass(frozen=True)
class Entry:
    """One file of the catalog. `repo` publishes it, `source` has its safetensors, or both.

    `fallbacks` are other files that can take its name. A head has its kind in place of a `quant`.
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
    fallbacks: tuple["Entry", ...] = ()
    heads: tuple["Entry", ...] = ()
    built_in_head: bool = False
    is_head: bool = False

    @property
    def name(self) -> str:
        return f"{self.family}:{self.scale}-{self.quant}"

    @property
    def drafter(self) -> str | None:
        """The name of the draft that `pull` tries first."""
        if self.built_in_head:
            return "built-in"
        return self.heads[0].name if self.heads else self.draft

    @property
    def pair_size(self) -> int:
        return self.size + sum(entry.size for entry in find(self.drafter or "")[:1])


@functools.cache
def entries() -> tuple[Entry, ...]:
    """All entries. A family's default scale comes first, and so does a scale's default quant."""
    families = tomllib.loads(Path(__file__).with_name("catalog.toml").read_text("utf-8"))
    return tuple(
        entry
        for family, shared in families.items()
        for scale, model in shared["models"].items()
        for entry in _entries_of(family, scale, shared | model)
    )


def _entries_of(family: str, scale: str, model: dict[str, Any]) -> Iterator[Entry]:
    def entry(quant: str, file: dict[str, Any], **more: Any) -> Entry:
        return Entry(
            family=family,
            scale=scale,
            quant=quant,
            size=file.get("bytes") or int(model["parameters"] * _BITS[quant] / 8),
            licence=model["licence"],
            draft=model.get("draft"),
            vocabulary_size=model["vocabulary_size"],
            vocabulary_key=model.get("vocabulary_key"),
            repo=file.get("repo", ""),
            file=file.get("file", ""),
            revision=file.get("revision", ""),
            sha256=file.get("sha256", ""),
            source=model.get("source", ""),
            built_in_head=file.get("built_in_head", False),
            **more,
        )

    heads = tuple(entry(kind, file, is_head=True) for kind, file in model.get("heads", {}).items())
    for quant, files in model["files"].items():
        first, *others = files if isinstance(files, list) else [files]
        fallbacks = tuple(entry(quant, file) for file in others)
        yield entry(quant, first, fallbacks=fallbacks, heads=heads)


def find(name: str) -> list[Entry]:
    """The entries that a name may mean, the default first. A family means its default scale."""
    name = name.lower()
    if ":" not in name:
        name += next((f":{entry.scale}" for entry in entries() if entry.family == name), "")
    found = [entry for entry in entries() if name in (entry.name, f"{entry.family}:{entry.scale}")]
    return found or [head for entry in entries() for head in entry.heads if head.name == name][:1]


def published_as(repo: str, file: str) -> Entry | None:
    every = (each for entry in entries() for each in (entry, *entry.fallbacks, *entry.heads))
    return next((e for e in every if e.file == file and e.repo.lower() == repo.lower()), None)


def drafts() -> list[Entry]:
    names = dict.fromkeys(entry.draft for entry in entries() if entry.draft)
    return [find(name)[0] for name in names]


def suggest(name: str, others: Iterable[str] = ()) -> str:
    """A sentence that names the nearest known model, with a leading space; or nothing."""
    import difflib

    known = [*others]
    for entry in entries():
        known += [entry.family, f"{entry.family}:{entry.scale}", entry.name]
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
