"""Remembers the advice that is given only once on a machine."""

from localspec import Stats
from localspec_registry.library import Library, LocalModel
from localspec_registry.storage import Cache

_GIVEN = Cache("hints", version=1)


def is_new(hint: str) -> bool:
    """Whether the hint has not been given before; from now on, it has."""
    if hint in _GIVEN.read():
        return False
    _GIVEN.update({hint: True})
    return True


def lookup_gains_little(stats: Stats) -> bool:
    """Whether a reply without a draft was long enough to show that."""
    return stats.tokens >= 100 and stats.tokens_per_step < 1.2


def about_distilling(target: LocalModel, installed: Library) -> str:
    """The advice for a model that has no draft, and can get one only by distilling."""
    from localspec_registry import pairing
    from localspec_registry.pairing import distilled

    if distilled.obstacle(target) or distilled.heads_of(target, installed):
        return ""
    if pairing.choose(target, installed) or pairing.better_in_catalog(target, installed):
        return ""
    name = target.path if target.origin == "path" else target.name
    return (
        "Lookup helps only where text repeats. A draft that is trained on this machine may help "
        f"everywhere: localspec distill {name}"
    )
