"""Estimates a draft's acceptance rate before it has been measured, and the speed-up from it."""

import math
import re

from localspec_registry.library import LocalModel, catalog
from localspec_registry.metadata import model_arch, modelfile
from localspec_registry.metadata.modelfile import ModelInfo
from localspec_registry.pairing import borrowed

OWN_HEAD = 0.85
# What has been reported for the MTP head of Qwen3.5 on a fine-tune of it.
_BASE_HEAD = 0.74
# A head's draft token reads a layer or so and the output matrix, whatever else its file holds.
_HEAD_COST = 0.1
# A block reads a few layers and the output matrix once. Each draft token adds a row to verify.
_BLOCK_COST, _ROW_COST = 0.3, 0.1


def is_made_for(head: LocalModel, target: LocalModel) -> bool:
    """Whether the head's source suggests that it was trained for the target. No header says so."""
    listed = [entry.name for model in catalog.find(target.name)[:1] for entry in model.heads]
    same_repo = bool(head.repo) and head.repo == target.repo
    return head.path == target.path or same_repo or head.name in listed


def of_head(target: LocalModel, head: LocalModel) -> float:
    """The prior of a head. It suffers more than a draft model from other weights."""
    words = f"{head.name} {head.info.title}".lower()
    if is_made_for(head, target):
        return OWN_HEAD
    family = _family(words)
    by_name = OWN_HEAD - 0.01 - (3 * _unlikeness(target, words) if family else 0)
    ours, theirs = model_arch.describe(target.path), model_arch.describe(head.path)
    # An MTP head keeps its model's architecture and depth, which a fine-tune has too.
    same_shape = theirs.kind == "mtp" and theirs.layers == ours.layers
    bases = (_family(base.lower().replace(" ", "-")) for base in ours.base_models)
    return max(by_name, _BASE_HEAD) if same_shape or family in bases else by_name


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
    words = words.removeprefix(borrowed.PREFIX)
    name = modelfile.SIDECAR.sub("", words.split(" ")[0].rpartition("/")[2])
    found = re.search(r"[a-z]+[- ]?\d+(\.\d+)?", name)
    return re.sub("[- ]", "", found[0]) if found else ""


def score(
    target: ModelInfo, draft_size: int, acceptance: float, is_head: bool, block_size: int = 0
) -> float:
    """The speed-up with the best draft length, if a forward pass costs its file's size.

    A head with a `block_size` drafts up to so many tokens in one pass.
    """
    share = draft_size / target.size

    def speed_up(length: int) -> float:
        each = min(share, _HEAD_COST) if is_head else share
        drafting = min(share + _HEAD_COST, _BLOCK_COST) if block_size else length * each
        return sum(acceptance**i for i in range(length + 1)) / (1 + drafting + _ROW_COST * length)

    return max(map(speed_up, range(1, min(block_size or 7, 7) + 1)))
