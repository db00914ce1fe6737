"""Which installed models can draft for a target, and which of them is likely to be best."""

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path

from localspec_registry import catalog, modelfile, vocabulary
from localspec_registry.errors import DraftMismatchError
from localspec_registry.header import read_header
from localspec_registry.library import Library, LocalModel
from localspec_registry.modelfile import Facts
from localspec_registry.storage import Cache
from localspec_registry.vocabulary import Verdict, Vocabulary

_ACCEPTANCE = Cache("acceptance", version=1)
_PRIOR_WEIGHT = 50
_MEMORY = 5000
_SIZE_SLACK = 1024


@dataclass(frozen=True)
class Candidate:
    """`score` is a rough speed-up, good only for ranking. `measured` is an acceptance rate."""

    model: LocalModel
    verdict: Verdict
    cheap: bool
    score: float
    measured: float | None

    @property
    def usable(self) -> bool:
        return self.verdict.match != "none" and self.cheap


def judge(target: LocalModel, draft: LocalModel) -> Verdict:
    if draft.facts.unfit:
        return Verdict("none", f"it is {draft.facts.unfit}, which cannot draft alone")
    if target.facts.vocabulary_checksum == draft.facts.vocabulary_checksum:
        return Verdict("exact", "the same vocabulary")
    return vocabulary.compare(vocabulary_of(target), vocabulary_of(draft))


def require_match(target: LocalModel, draft: LocalModel) -> None:
    verdict = judge(target, draft)
    if verdict.match == "none":
        raise DraftMismatchError(
            f"{draft.name} cannot draft for {target.name}: {verdict.reason}. "
            f"`localspec pair {target.name}` lists the drafts that can."
        )


def is_cheap(draft: Facts, target: Facts) -> bool:
    """Whether a pass of the draft can cost little enough to be worth its memory."""
    smaller = 2 * draft.parameters <= target.parameters and draft.size < target.size
    return smaller or 5 * draft.size <= 3 * target.size


def rank(target: LocalModel, library: Library) -> list[Candidate]:
    """Every other installed model, the best draft first."""
    return _ranked(target, [model for model in library.models if model.path != target.path])


def choose(target: LocalModel, library: Library) -> list[LocalModel]:
    """The draft for `draft="auto"`, if there is one. A second does not pay for its memory."""
    ours = target.facts
    # Publishers disagree on which tokens are special, so a near size also earns a comparison.
    likely = [
        model
        for model in library.models
        if is_cheap(model.facts, ours)
        if model.facts.vocabulary_key == ours.vocabulary_key
        or abs(model.facts.vocabulary_size - ours.vocabulary_size) <= _SIZE_SLACK
    ]
    return [candidate.model for candidate in _ranked(target, likely) if candidate.usable][:1]


def better_in_catalog(target: LocalModel, library: Library) -> catalog.Entry | None:
    """A catalog draft, not yet installed, that should beat the installed ones."""
    ours = target.facts
    listed = catalog.find(target.name)
    if listed:
        options = catalog.find(listed[0].draft) if listed[0].draft else []
    else:
        options = [
            entry
            for entry in catalog.drafts()
            if entry.vocabulary_key == ours.vocabulary_key and 2 * entry.size <= ours.size
        ]

    def score(entry: catalog.Entry) -> float:
        return _score(ours, entry.size, _expected(target, entry.name, entry.size))

    best = max(options, key=score, default=None)
    if best is None or library.get(best.name):
        return None
    installed = [candidate.score for candidate in rank(target, library) if candidate.usable]
    return best if score(best) > max(installed, default=0) else None


def record_acceptance(target: LocalModel, draft: LocalModel, hits: int, tries: int) -> None:
    """Adds to the count of how often the draft's first choice was the target's token."""
    key = _pair_key(target, draft)
    old_hits, old_tries = _counts(_ACCEPTANCE.read().get(key))
    fade = min(1.0, _MEMORY / max(old_tries, 1))
    _ACCEPTANCE.update({key: [old_hits * fade + hits, old_tries * fade + tries]})


def vocabulary_of(model: LocalModel) -> Vocabulary:
    return _read_vocabulary(model.path, tuple(modelfile.stamp(model.path)))


@functools.lru_cache(maxsize=2)
def _read_vocabulary(path: Path, stamp: tuple[int, ...]) -> Vocabulary:
    return Vocabulary.of(read_header(path))


def _ranked(target: LocalModel, models: list[LocalModel]) -> list[Candidate]:
    measured = _ACCEPTANCE.read()
    candidates = []
    for model in models:
        hits, tries = _counts(measured.get(_pair_key(target, model)))
        prior = _expected(target, f"{model.name} {model.facts.title}", model.facts.size)
        acceptance = (hits + _PRIOR_WEIGHT * prior) / (tries + _PRIOR_WEIGHT)
        candidates.append(
            Candidate(
                model,
                judge(target, model),
                is_cheap(model.facts, target.facts),
                _score(target.facts, model.facts.size, acceptance),
                hits / tries if tries >= _PRIOR_WEIGHT else None,
            )
        )
    outdone = _outdone(target, models)
    return sorted(
        candidates,
        key=lambda c: (not c.usable, c.verdict.match == "none", c.model.name in outdone, -c.score),
    )


def _outdone(target: LocalModel, models: list[LocalModel]) -> set[str]:
    """The other formats of the catalog's draft, if that is here. Its format was measured."""
    listed = catalog.find(target.name)
    if not listed or listed[0].draft not in {model.name for model in models}:
        return set()
    formats = catalog.find(str(listed[0].draft).rpartition("-")[0])
    return {entry.name for entry in formats if entry.name != listed[0].draft}


def _expected(target: LocalModel, draft_words: str, draft_size: int) -> float:
    """A guess at acceptance: a vocabulary cannot tell base from instruct, but names can."""
    ours, theirs = f"{target.name} {target.facts.title}".lower(), draft_words.lower()
    acceptance = 0.82 + 0.03 * math.log(min(1.0, draft_size / target.facts.size))
    if _family(ours) != _family(theirs):
        acceptance -= 0.06
    for tuning in ("coder", "math", "distill", r"\bbase\b"):
        if bool(re.search(tuning, ours)) != bool(re.search(tuning, theirs)):
            acceptance -= 0.05
    return acceptance


def _family(words: str) -> str:
    found = re.search(r"[a-z]+[- ]?\d+(\.\d+)?", words.split(" ")[0].rpartition("/")[2])
    return re.sub("[- ]", "", found[0]) if found else ""


def _score(target: Facts, draft_size: int, acceptance: float) -> float:
    """Tokens per unit of time for the best chain, taking a pass to cost its file's size."""
    cost = draft_size / target.size + 0.1
    return max(sum(acceptance**i for i in range(k + 1)) / (1 + k * cost) for k in range(1, 8))


def _counts(entry: object) -> tuple[float, float]:
    match entry:
        case [int() | float() as hits, int() | float() as tries]:
            return hits, tries
    return 0, 0


def _pair_key(target: LocalModel, draft: LocalModel) -> str:
    return "|".join(f"{model.path.name}:{model.facts.size}" for model in (target, draft))
