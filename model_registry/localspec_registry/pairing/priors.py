"""Estimates a draft's acceptance rate before it has been measured, and the speed-up from it."""

import math
import re

from localspec_registry.library import LocalModel, catalog
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.modelfile import ModelInfo

OWN_HEAD = 0.85
# A head's draft token reads a layer or so and the output matrix, whatever else its file holds.
_HEAD_COST = 0.1


def is_made_for(head: LocalModel, target: LocalModel) -> bool:
    """Whether the head's source suggests that it was trained for the target. No header says so."""
    listed = [entry.name for model in catalog.find(target.name)[:1] for entry in model.heads]
    same_repo = bool(head.repo) and head.repo == target.repo
    return head.path == target.path or same_repo or head.name in listed


def of_head(target: LocalModel, head: LocalModel) -> float:
    """The prior of a head. It suffers more than a draft model from other weights."""
    words = f"{head.name} {head.info.title}".lower()
    named = 3 * _unlikeness(target, words) if _family(words) else 0
    return OWN_HEAD if is_made_for(head, target) else OWN_HEAD - 0.01 - named


def of_model(target: LocalModel, draft_words: str, draft_size: int) -> float:
    """The prior of a draft model, from its size and the words in its name."""
    share = min(1.0, draft_size / target.info.size)
    return 0.82 + 0.03 * math.log(share) - _unlikeness(target, draft_words)


def _unlikeness(target: LocalModel, draft_words: str) -> float:
    """The acceptance lost if the two names suggest another family or another fine-tuning."""
    ours, theirs = f"{target.name} {target.info.title}".lower(), draft_words.lower()
    tunings = ("coder", "math", "distill", r"\bbase\b")
    differing = sum(bool(re.search(t, ours)) != bool(re.search(t, theirs)) for t in tunings)
    return 0.06 * (_family(ours) != _family(theirs)) + 0.05 * differing


def _family(words: str) -> str:
    name = modelfile.SIDECAR.sub("", words.split(" ")[0].rpartition("/")[2])
    found = re.search(r"[a-z]+[- ]?\d+(\.\d+)?", name)
    return re.sub("[- ]", "", found[0]) if found else ""


def score(target: ModelInfo, draft_size: int, acceptance: float, is_head: bool) -> float:
    """The speed-up with the best draft length, if a forward pass costs its file's size."""
    cost = min(draft_size / target.size, _HEAD_COST if is_head else math.inf) + 0.1
    return max(sum(acceptance**i for i in range(k + 1)) / (1 + k * cost) for k in range(1, 8))
