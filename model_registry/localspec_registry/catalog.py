"""The models that can be pulled by a short name, as listed in `catalog.toml`."""

import functools
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

STARTER = "smollm2"
# Bits a weight, with the tensors that llama.cpp keeps finer; for files of unknown size.
_BITS = {"f16": 16.0, "q8_0": 8.5, "q4_k_m": 5.2, "q4_0": 4.9}


@dataclass(frozen=True)
class Entry:
    """One file. `repo` publishes it, `source` has safetensors to build it from, or both."""

    family: str
    scale: str
    quant: str
    size: int
    licence: str
    draft: str | None
    vocabulary_size: int
    vocabulary_key: str | None
    repo: str | None
    file: str | None
    revision: str | None
    sha256: str | None
    source: str | None

    @property
    def name(self) -> str:
        return f"{self.family}:{self.scale}-{self.quant}"

    @property
    def pair_size(self) -> int:
        return self.size + (find(self.draft)[0].size if self.draft else 0)


@functools.cache
def entries() -> tuple[Entry, ...]:
    """Within a family the default scale comes first, and within a scale the default quant."""
    families = tomllib.loads(Path(__file__).with_name("catalog.toml").read_text("utf-8"))
    return tuple(
        Entry(
            family=family,
            scale=scale,
            quant=quant,
            size=file.get("bytes") or int(model["parameters"] * _BITS[quant] / 8),
            licence=model.get("licence", shared["licence"]),
            draft=model.get("draft"),
            vocabulary_size=shared["vocabulary_size"],
            vocabulary_key=shared.get("vocabulary_key"),
            repo=file.get("repo"),
            file=file.get("file"),
            revision=file.get("revision"),
            sha256=file.get("sha256"),
            source=model.get("source"),
        )
        for family, shared in families.items()
        for scale, model in shared["models"].items()
        for quant, file in model["files"].items()
    )


def find(name: str) -> list[Entry]:
    """The entries that a name may mean, the default first. A family means its default scale."""
    name = name.lower()
    if ":" not in name:
        name += next((f":{entry.scale}" for entry in entries() if entry.family == name), "")
    return [entry for entry in entries() if name in (entry.name, f"{entry.family}:{entry.scale}")]


def published_as(repo: str, file: str) -> Entry | None:
    wanted = (repo.lower(), file)
    return next((e for e in entries() if e.repo and (e.repo.lower(), e.file) == wanted), None)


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
