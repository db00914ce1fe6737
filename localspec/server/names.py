"""Resolves a client's `model` to an installed model or a preset, and never to a path."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from localspec.server.api_error import APIError
from localspec.settings.values import Defaults, Preset
from localspec_registry import library
from localspec_registry.errors import LocalspecError
from localspec_registry.library import Library, LocalModel

_LONGEST_NAME = 500


def identity_of(file: LocalModel) -> object:
    """Ollama's models may share their weights, and differ in an adapter or a system prompt."""
    return file.path, file.info, file.source.manifest


@dataclass(frozen=True)
class ServedModel:
    """A model's file and a preset, under the name that clients know them by.

    The server's own user may give `overrides` of the server's load options, and may open a file
    that is not installed. Such a model is `private`, and no request without a name gets it.
    """

    name: str
    file: LocalModel
    preset: Preset = field(default_factory=Preset)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    private: bool = False

    @property
    def modified(self) -> datetime:
        try:
            return datetime.fromtimestamp(self.file.path.stat().st_mtime, UTC)
        except OSError:
            return datetime.fromtimestamp(0, UTC)


class ModelNames:
    """The names that are served. With `only`, every name means that model.

    `settings` gives the presets and the default model as they are now.
    """

    def __init__(
        self, settings: Callable[[], Defaults] = Defaults, only: ServedModel | None = None
    ) -> None:
        self.settings, self.only = settings, only
        self._scanned = Library([], [], []), 0.0

    def listed(self) -> list[ServedModel]:
        settings = self.settings()
        installed = self._scan() if settings.presets or not self.only else Library([], [], [])
        plain = (
            [self.only]
            if self.only
            else [ServedModel(m.name, m) for m in installed.models + installed.embedders]
        )
        presets = (self._preset(name, settings, installed) for name in settings.presets)
        return list({served.name: served for served in [*plain, *presets] if served}.values())

    def find(self, name: str) -> ServedModel:
        """No name means the default model, or else the only one that is installed."""
        settings, spellings = self.settings(), (name, name.removesuffix(":latest"))
        preset = next((each for each in spellings if each in settings.presets), None)
        if self.only and not preset:
            return self.only

        def among(installed: Library) -> ServedModel | None:
            if preset:
                return self._preset(preset, settings, installed)
            files = (_file(each, settings.model, installed) for each in spellings)
            return next((ServedModel(file.name, file) for file in files if file), None)

        # A scan takes as long as there are models, so it is repeated only if it may say more.
        installed, when = self._scanned
        found = among(installed)
        if not (found and library.is_unchanged_since(found.file, when)):
            found = among(self._scan()) or self.only
        if found:
            return found
        problem = f"No installed model is called {name!r:.200}" if name else "Name a `model`"
        if preset:
            problem = f"The preset {preset!r:.200} names no installed model"
        advice = "/v1/models lists them, and `localspec pull` installs more"
        raise APIError(404, f"{problem}: {advice}.", "model", "model_not_found")

    def _scan(self) -> Library:
        when = time.time()
        self._scanned = (installed := library.scan()), when
        return installed

    def _preset(self, name: str, settings: Defaults, installed: Library) -> ServedModel | None:
        preset = settings.presets[name]
        if self.only and not preset.model:
            return replace(self.only, name=name, preset=preset)
        file = _file("", preset.model or settings.model, installed)
        if not file or (self.only and identity_of(file) != identity_of(self.only.file)):
            return None
        return ServedModel(name, file, preset)


def _file(name: str, default: str | None, installed: Library) -> LocalModel | None:
    """A client gives `name`. The user's settings give `default`, so that may be a path."""
    if name:
        usable = {model.name: model for model in installed.models + installed.embedders}
        candidates = library.candidate_names(name[:_LONGEST_NAME], installed)
        return next((usable[each] for each in candidates if each in usable), None)
    if not default:
        return installed.models[0] if len(installed.models) == 1 else None
    try:
        return library.resolve(default, installed)
    except LocalspecError:
        return None
