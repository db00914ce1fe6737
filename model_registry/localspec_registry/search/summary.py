"""Summarises a model of the catalog or of this machine, and matches summaries against words."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from localspec_registry import library
from localspec_registry.library import Library, LocalModel, catalog, projectors
from localspec_registry.metadata import traits
from localspec_registry.metadata.modelfile import EMBEDDER

CAPABILITIES = ("tools", "vision", "thinking")
_SYNONYMS = {"embedding": "embeddings embedder", "reranking": "reranker"}


@dataclass(frozen=True)
class ModelSummary:
    """What helps to choose a model. `pair_size` includes its `drafts`.

    A token reads `active_share` of its `size`. `keywords` also find it, and are not shown.
    """

    name: str
    description: str
    kind: catalog.Purpose
    capabilities: tuple[str, ...]
    size: int
    pair_size: int
    active_share: float
    drafts: tuple[str, ...]
    licence: str
    installed: bool
    keywords: tuple[str, ...] = field(default=(), compare=False)

    def matches(self, words: Sequence[str]) -> bool:
        """Whether each word is one of its capabilities, or is in its name or its description."""
        names = " ".join((self.name, *self.keywords)).lower()
        text = f"{self.kind} {self.description} {' '.join(self.capabilities)}".lower()

        def has(word: str) -> bool:
            if word in CAPABILITIES:
                return word in self.capabilities
            # 4b is not to find 14b or 0.4b, nor `ai` every word that has those letters.
            start = r"(?<![\d.])(?<!-a)" if re.fullmatch(r"[\d.]+[bm]", word) else ""
            in_name = re.search(start + re.escape(word), names)
            return bool(in_name or re.search(rf"(?<![\w.]){re.escape(word)}", text))

        return all(map(has, map(str.lower, words)))


def in_order(capabilities: Collection[str], has_projector: bool) -> tuple[str, ...]:
    found = {*capabilities, *(["vision"] if has_projector else [])}
    return tuple(name for name in CAPABILITIES if name in found)


def of_entry(entry: catalog.Entry, installed: Library) -> ModelSummary:
    spellings = (f"{alias}-{entry.quant}" for alias in entry.aliases)
    return ModelSummary(
        name=entry.name,
        description=entry.description,
        kind=entry.kind,
        capabilities=in_order(entry.capabilities, entry.projector),
        size=entry.size,
        pair_size=entry.pair_size,
        active_share=entry.active_share,
        drafts=tuple(entry.drafters),
        licence=entry.licence,
        installed=bool(installed.find(entry.name) or library.copies_of(entry, installed)),
        keywords=(*spellings, _SYNONYMS.get(entry.kind, "")),
    )


def of_installed(model: LocalModel, drafts: Sequence[LocalModel]) -> ModelSummary:
    """The catalog knows more than a header does, so it is asked first."""
    entry = next((each for each in catalog.find(model.name) if each.name == model.name), None)
    known = entry or traits.describe(model.path)
    embeds = model.info.unfit == EMBEDDER
    size, facts = model.info.size, facts_text(model.info.parameters, model.info.architecture)
    return ModelSummary(
        name=model.name,
        description=entry.description if entry else facts,
        kind="reranking" if model.info.ranks else "embedding" if embeds else "text",
        capabilities=in_order(known.capabilities, bool(projectors.find(model))),
        size=size,
        pair_size=size + sum(draft.info.size for draft in drafts if draft.path != model.path),
        active_share=known.active_share,
        drafts=tuple(draft.name for draft in drafts),
        licence=entry.licence if entry else "",
        installed=True,
        keywords=entry.aliases if entry else (),
    )


def facts_text(parameters: int, architecture: str, *more: str) -> str:
    """The description of a model for which nobody has written one. Unknown facts are left out."""
    count = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
    facts = (f"{count} parameters" if parameters else "", architecture[:40], *more)
    return ", ".join(filter(None, facts))


def in_catalog(words: Sequence[str], installed: Library) -> list[list[ModelSummary]]:
    """For each model of the catalog that matches, its formats that do, with the default first."""
    named = catalog.find(words[0]) if len(words) == 1 else []
    models: dict[str, list[ModelSummary]] = {}
    for entry in catalog.entries():
        if (summary := of_entry(entry, installed)).matches(words) or entry in named:
            models.setdefault(entry.model, []).append(summary)
    return list(models.values())
