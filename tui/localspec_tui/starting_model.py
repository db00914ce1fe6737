"""The model that the chat and `run` start with, where the user names none."""

import contextlib
from collections.abc import Iterable

from localspec_registry.errors import LocalspecError


def starting_model(names: Iterable[str | None], fixed: str | None) -> str | None:
    """The first of these that is installed; else the largest modest model, if there is one.

    `fixed` is the model of the settings, which is taken even if it is not installed.
    """
    from localspec_registry import library
    from localspec_registry.library import index

    installed = None
    for name in filter(None, names):
        with contextlib.suppress(LocalspecError):
            if name == fixed or library.resolve(name, installed := installed or library.scan()):
                return name
    installed = installed or library.scan()
    drafts = {name for name, record in index.read().items() if not record.asked}
    models = [model for model in installed.models if model.name not in drafts] or installed.models
    by_size = sorted(models, key=lambda m: (m.info.parameters, -m.info.size))
    modest = [model for model in by_size if model.info.size < 6e9]
    return (modest or by_size[:1])[-1].name if by_size else None
