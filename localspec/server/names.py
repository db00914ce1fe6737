"""Resolves a client's `model` to an installed model or a preset, and never to a path."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from localspec.server.api_error import APIError
from localspec.settings.values import Preset
from localspec_registry import library
from localspec_registry.errors import LocalspecError
from localspec_registry.library import Library, LocalModel

_LONGEST_NAME = 500


def identity_of(file: LocalModel) -> object:
    """Ollama's models may share their weights, and differ in an adapter or a system prompt."""
    return file.path, file.info, file.source.manifest


@dataclass(frozen=True)
class ServedModel:
    """A model's file and a preset, under the name that clients know them by."""

    name: str
    file: LocalModel
    preset: Preset = field(default_factory=Preset)

    @property
    def modified(self) -> datetime:
        try:
            return datetime.fromtimestamp(self.file.path.stat().st_mtime, UTC)
        except OSError:
            return datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class ModelNames:
    """The names that are served. With `only`, every name means that model.

    `default` is for a request or a preset that names none.
    """

    presets: Mapping[str, Preset] = field(default_factory=dict)
    default: str | None = None
    only: ServedModel | None = None

    def listed(self) -> list[ServedModel]:
        installed = library.scan() if self.presets or not self.only else Library([], [], [])
        plain = (
            [self.only]
            if self.only
            else [ServedModel(m.name, m) for m in installed.models + installed.embedders]
        )
        presets = [served for name in self.presets if (served := self._preset(name, installed))]
        return list({served.name: served for served in plain + presets}.values())

    def find(self, name: str) -> ServedModel:
        """No name means the default model, or else the only one that is installed."""
        spellings = name, name.removesuffix(":latest")
        preset = next((each for each in spellings if each in self.presets), None)
        if self.only and not preset:
            return self.only
        installed = library.scan()
        if preset:
            found = self._preset(preset, installed) or self.only
        else:
            files = (self._file(each, installed) for each in spellings)
            found = next((ServedModel(file.name, file) for file in files if file), None)
        if found:
            return found
        problem = f"No installed model is called {name!r:.200}" if name else "Name a `model`"
        advice = "/v1/models lists them, and `localspec pull` installs more"
        raise APIError(404, f"{problem}: {advice}.", "model", "model_not_found")

    def _preset(self, name: str, installed: Library) -> ServedModel | None:
        preset = self.presets[name]
        if self.only and not preset.model:
            return replace(self.only, name=name, preset=preset)
        file = self._file(preset.model or "", installed, trusted=True)
        if not file or (self.only and identity_of(file) != identity_of(self.only.file)):
            return None
        return ServedModel(name, file, preset)

    def _file(self, name: str, installed: Library, trusted: bool = False) -> LocalModel | None:
        usable = {model.name: model for model in installed.models + installed.embedders}
        if not name and not self.default:
            return installed.models[0] if len(installed.models) == 1 else None
        if trusted or not name:
            try:
                return library.resolve(name or self.default or "", installed)
            except LocalspecError:
                return None
        candidates = library.candidate_names(name[:_LONGEST_NAME], installed)
        return next((usable[each] for each in candidates if each in usable), None)
