"""Finds the installed models and heads that can draft for a target, and ranks them."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from localspec_registry.errors import DraftMismatchError
from localspec_registry.library import Library, LocalModel, ModelName, catalog, index, resolve
from localspec_registry.metadata import heads, model_arch, modelfile, vocabulary
from localspec_registry.metadata.header import read_header
from localspec_registry.metadata.modelfile import HEAD, ModelInfo
from localspec_registry.metadata.vocabulary import VocabMatch, Vocabulary
from localspec_registry.pairing import priors
from localspec_registry.storage import Cache

BUILT_IN = "built-in"

_ACCEPTANCE = Cache("acceptance", version=1)
# The prior counts as so many draft tokens, and measurements fade beyond so many.
_PRIOR_WEIGHT, _MEMORY = 50, 5000
_SIZE_SLACK = 1024
# A head with a lower acceptance rate was trained for other weights.
_FOREIGN_HEAD = 0.3


@dataclass(frozen=True)
class Candidate:
    """A possible draft for a target. `score` is a rough speed-up, good only for ranking.

    `measured` is its acceptance rate here. `reject_reason` says why it is not worth using, even if
    its vocabulary matches.
    """

    model: LocalModel
    vocab: VocabMatch
    reject_reason: str
    score: float
    measured: float | None

    @property
    def usable(self) -> bool:
        return self.vocab.match != "none" and not self.reject_reason

    @property
    def reason(self) -> str:
        doubted = self.reject_reason and self.vocab.match != "none"
        return self.vocab.reason + (f"; but {self.reject_reason}" if doubted else "")


def is_head(draft: LocalModel) -> bool:
    return draft.info.unfit == HEAD


def built_in(target: LocalModel) -> list[LocalModel]:
    """The head in the target's own file, if it has one."""
    own = model_arch.describe(target.path)
    if target.info.unfit or not own.kind:
        return []
    info = dataclasses.replace(target.info, size=own.head_size, unfit=HEAD)
    return [LocalModel(BUILT_IN, target.path, info, "built in", target.repo)]


def resolve_draft(target: LocalModel, name: ModelName, library: Library) -> LocalModel:
    if name != BUILT_IN:
        return resolve(name, library)
    if not (own := built_in(target)):
        raise DraftMismatchError(f"{target.name} has no built-in head. Choose another draft.")
    return own[0]


def check_match(target: LocalModel, draft: LocalModel) -> VocabMatch:
    if is_head(draft):
        return _check_head(target, draft)
    if draft.info.unfit:
        return VocabMatch("none", f"it is {draft.info.unfit}, which cannot draft")
    return _compare(target, draft)


def _check_head(target: LocalModel, head: LocalModel) -> VocabMatch:
    theirs = model_arch.describe(head.path)
    if reason := heads.incompatibility(model_arch.describe(target.path), theirs):
        return VocabMatch("none", reason)
    # A head may leave the tokens' texts to its target.
    vocab = _compare(target, head) if head.info.vocabulary_size else VocabMatch("exact", "no texts")
    if vocab.match == "none":
        return vocab
    return VocabMatch(vocab.match, f"{theirs.title} that fits this architecture and width")


def _compare(target: LocalModel, draft: LocalModel) -> VocabMatch:
    if target.info.vocabulary_checksum == draft.info.vocabulary_checksum:
        return VocabMatch("exact", "the same vocabulary")
    return vocabulary.compare(vocabulary_of(target), vocabulary_of(draft))


def require_match(target: LocalModel, draft: LocalModel) -> None:
    vocab = check_match(target, draft)
    if vocab.match == "none":
        raise DraftMismatchError(
            f"{draft.name} cannot draft for {target.name}: {vocab.reason}. "
            f"`localspec pair {target.name}` lists the drafts that can."
        )


def is_cheap(draft: ModelInfo, target: ModelInfo) -> bool:
    """Whether the draft is small enough, beside the target, to be worth its memory."""
    smaller = 2 * draft.parameters <= target.parameters and draft.size < target.size
    return smaller or 5 * draft.size <= 3 * target.size


def rank(target: LocalModel, library: Library) -> list[Candidate]:
    """Every head and every other installed model, the best draft first."""
    models = [model for model in library.models if model.path != target.path]
    return ranked(target, [*built_in(target), *library.heads, *models])


def usable(target: LocalModel, library: Library) -> list[LocalModel]:
    """The drafts that are worth using, the best first."""
    ours = target.info
    # Publishers disagree on which tokens are special, so a near size also earns a comparison.
    likely = [
        model
        for model in library.models
        if is_cheap(model.info, ours)
        if model.info.vocabulary_key == ours.vocabulary_key
        or abs(model.info.vocabulary_size - ours.vocabulary_size) <= _SIZE_SLACK
    ]
    found = [] if ours.unfit else ranked(target, [*built_in(target), *library.heads, *likely])
    return [candidate.model for candidate in found if candidate.usable]


def choose(target: LocalModel, library: Library) -> list[LocalModel]:
    """The draft for `draft="auto"`, if there is one. A second does not pay for its memory."""
    return usable(target, library)[:1]


def better_in_catalog(target: LocalModel, library: Library) -> catalog.Entry | None:
    """A catalog draft, not yet installed, that should beat the installed ones."""
    ours = target.info
    listed = catalog.find(target.name)
    if listed:
        options = catalog.find(listed[0].draft) if listed[0].draft else []
    else:
        options = [
            entry
            for entry in catalog.drafts()
            if entry.vocabulary_key == ours.vocabulary_key and 2 * entry.size <= ours.size
        ]

    record = index.read().get(target.name)
    lacking = record.lacks if record else []
    options += [head for entry in listed[:1] for head in entry.heads if head.name not in lacking]

    def score(entry: catalog.Entry) -> float:
        model = priors.of_model(target, entry.name, entry.size)
        acceptance = priors.OWN_HEAD if entry.is_head else model
        return priors.score(ours, entry.size, acceptance, entry.is_head)

    best = max(options, key=score, default=None)
    if best is None or library.find(best.name):
        return None
    installed = [candidate for candidate in rank(target, library) if candidate.usable]
    if any(is_head(candidate.model) for candidate in installed):
        return None
    return best if score(best) > max((each.score for each in installed), default=0) else None


def record_acceptance(target: LocalModel, draft: LocalModel, hits: int, tries: int) -> None:
    """Adds to the count of how often the draft's first choice was the target's."""
    key = _pair_key(target, draft)
    old_hits, old_tries = _counts(_ACCEPTANCE.read().get(key))
    fade = min(1.0, _MEMORY / max(old_tries, 1))
    _ACCEPTANCE.update({key: [old_hits * fade + hits, old_tries * fade + tries]})


def vocabulary_of(model: LocalModel) -> Vocabulary:
    return _read_vocabulary(model.path, tuple(modelfile.stamp(model.path)))


@functools.lru_cache(maxsize=2)
def _read_vocabulary(path: Path, stamp: tuple[int, ...]) -> Vocabulary:
    return Vocabulary.of(read_header(path))


def ranked(target: LocalModel, models: list[LocalModel]) -> list[Candidate]:
    measured = _ACCEPTANCE.read()
    candidates = []
    for model in models:
        hits, tries = _counts(measured.get(_pair_key(target, model)))
        words, size = f"{model.name} {model.info.title}", model.info.size
        prior = (
            priors.of_head(target, model)
            if is_head(model)
            else priors.of_model(target, words, size)
        )
        acceptance = (hits + _PRIOR_WEIGHT * prior) / (tries + _PRIOR_WEIGHT)
        reject_reason = ""
        if not is_head(model) and not is_cheap(model.info, target.info):
            reject_reason = "too large to save time"
        elif is_head(model) and acceptance < _FOREIGN_HEAD:
            reject_reason = "it is seldom right, so it was probably trained for other weights"
        candidates.append(
            Candidate(
                model,
                check_match(target, model),
                reject_reason,
                priors.score(target.info, size, acceptance, is_head(model)),
                hits / tries if tries >= _PRIOR_WEIGHT else None,
            )
        )
    other_formats = _other_formats(target, models)
    return sorted(
        candidates,
        key=lambda c: (
            not c.usable,
            c.vocab.match == "none",
            c.model.name in other_formats,
            -c.score,
        ),
    )


def _other_formats(target: LocalModel, models: list[LocalModel]) -> set[str]:
    """The other quantisations of the catalog's draft, which rank below it if it is installed."""
    listed = catalog.find(target.name)
    if not listed or listed[0].draft not in {model.name for model in models}:
        return set()
    formats = catalog.find(str(listed[0].draft).rpartition("-")[0])
    return {entry.name for entry in formats if entry.name != listed[0].draft}


def _counts(entry: object) -> tuple[float, float]:
    match entry:
        case [int() | float() as hits, int() | float() as tries]:
            return hits, tries
    return 0, 0


def _pair_key(target: LocalModel, draft: LocalModel) -> str:
    return "|".join(f"{model.path.name}:{model.info.size}" for model in (target, draft))
