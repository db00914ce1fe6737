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
from localspec_registry.pairing import borrowed, distilled, priors
from localspec_registry.storage import Cache

BUILT_IN = "built-in"

_ACCEPTANCE = Cache("acceptance", version=1)
# The prior counts as so many draft tokens, and measurements fade beyond so many.
_PRIOR_WEIGHT, _MEMORY = 50, 5000
_SIZE_SLACK = 1024
# A head with a lower acceptance rate was trained for other weights.
_FOREIGN_HEAD = 0.3
# While the best draft is right less often than this, other heads are worth a try.
_GOOD_ENOUGH = 0.7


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
    def is_poor(self) -> bool:
        return self.measured is not None and self.measured < _GOOD_ENOUGH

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
    if isinstance(name, str) and name.startswith(borrowed.PREFIX):
        owner = resolve(name.removeprefix(borrowed.PREFIX), library)
    elif name == BUILT_IN:
        owner = target
    else:
        return resolve(name, library)
    if not (own := built_in(owner)):
        raise DraftMismatchError(f"{owner.name} has no built-in head. Choose another draft.")
    return own[0] if owner.path == target.path else borrowed.head_of(owner) or own[0]


def heads_for(target: LocalModel, library: Library) -> list[LocalModel]:
    """The target's own head, those in files of their own, and those of models of its shape."""
    return [*built_in(target), *library.heads, *borrowed.heads_for(target, library)]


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
    if record := distilled.record_of(head):
        origin = "these weights" if distilled.is_from(record, target) else record.target
        return VocabMatch(vocab.match, f"{theirs.title} that was distilled from {origin}")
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
    return ranked(target, [*heads_for(target, library), *models])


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
    found = [] if ours.unfit else ranked(target, [*heads_for(target, library), *likely])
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
    own = listed[:1] or _base_in_catalog(target)
    options += [head for entry in own for head in entry.heads if head.name not in lacking]

    def score(entry: catalog.Entry) -> float:
        model = priors.of_model(target, entry.name, entry.size)
        acceptance = priors.OWN_HEAD if entry.is_head else model
        return priors.score(ours, entry.size, acceptance, entry.is_head)

    installed = [candidate for candidate in rank(target, library) if candidate.usable]
    if any(is_head(candidate.model) and not candidate.is_poor for candidate in installed):
        return None
    best = max((each for each in options if not library.find(each.name)), key=score, default=None)
    better = best and score(best) > max((each.score for each in installed), default=0)
    return best if better else None


def _base_in_catalog(target: LocalModel) -> list[catalog.Entry]:
    """The catalog's model that a fine-tune's header or name says it was made from."""
    names = [*model_arch.describe(target.path).base_models, target.path.name]
    named = filter(None, map(catalog.named_in, names))
    return [entry for entry in named if entry.architecture == target.info.architecture][:1]


def record_acceptance(target: LocalModel, draft: LocalModel, hits: int, tries: int) -> None:
    """Adds to the count of how often the draft's first choice was the target's.

    No `tries` at all mean that a head could not be loaded, which ends its turn to be measured.
    """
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
    candidates, beaten = [], {}
    for model in models:
        hits, tries = _counts(measured.get(_pair_key(target, model)))
        words, size = f"{model.name} {model.info.title}", model.info.size
        prior = (
            priors.of_head(target, model)
            if is_head(model)
            else priors.of_model(target, words, size)
        )
        if record := distilled.record_of(model):
            prior, beaten[model.name] = record.acceptance, record.rival
        if model.origin == borrowed.ORIGIN:
            # It brings an output matrix too, so it is never cheaper than the target's own head.
            size = max(size, model_arch.describe(target.path).head_size)
        # A block's advantage must not put an unknown head before one that was made for the target.
        is_known = tries >= _PRIOR_WEIGHT or priors.is_made_for(model, target)
        block_size = _tokens_in_a_pass(model) if is_known and is_head(model) else 0
        acceptance = (hits + _PRIOR_WEIGHT * prior) / (tries + _PRIOR_WEIGHT)
        reject_reason = ""
        if not is_head(model) and not is_cheap(model.info, target.info):
            reject_reason = "too large to save time"
        elif record and not distilled.is_from(record, target):
            reject_reason = "those are other weights"
        elif record:
            reject_reason = "" if record.wins else record.verdict
        elif is_head(model) and acceptance < _FOREIGN_HEAD:
            reject_reason = "it is seldom right, so it was probably trained for other weights"
        candidates.append(
            Candidate(
                model,
                check_match(target, model),
                reject_reason,
                priors.score(target.info, size, acceptance, is_head(model), block_size),
                hits / tries if tries >= _PRIOR_WEIGHT else None,
            )
        )
    candidates = [_above(each, beaten.get(each.model.name), candidates) for each in candidates]
    other_formats = _other_formats(target, models)
    candidates.sort(
        key=lambda c: (
            not c.usable,
            c.vocab.match == "none",
            c.model.name in other_formats,
            -c.score,
        ),
    )

    rival = beaten.get(candidates[0].model.name) if candidates else None

    def awaits_turn(candidate: Candidate) -> bool:
        failed = measured.get(_pair_key(target, candidate.model)) == [0, 0]
        is_new = candidate.measured is None and not failed and candidate.model.name != rival
        return is_head(candidate.model) and candidate.usable and is_new

    # Only the draft that is loaded gets measured, so a poor one would otherwise stay for good.
    if candidates and candidates[0].is_poor:
        candidates.sort(key=lambda candidate: not awaits_turn(candidate))
    return candidates


def _above(head: Candidate, rival: str | None, candidates: list[Candidate]) -> Candidate:
    """A distilled head was timed against its rival, which outweighs any estimate."""
    theirs = [each.score + 0.01 for each in candidates if each.model.name == rival] if rival else []
    return dataclasses.replace(head, score=max([head.score, *theirs])) if theirs else head


def _tokens_in_a_pass(head: LocalModel) -> int:
    """An MTP head with several layers has a block size too, but takes a pass for each token."""
    arch = model_arch.describe(head.path)
    return 0 if arch.kind == "mtp" else arch.block_size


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
    # A borrowed head is in one file by the time that it is measured, whatever its model's parts.
    file = modelfile.stem(draft.path.name) if draft.origin == borrowed.ORIGIN else draft.path.name
    return f"{target.path.name}:{target.info.size}|{file}:{draft.info.size}"
