"""Stands in for a model that is not downloaded, with files that have its headers and no weights.

Planning a load reads no weights, so it treats these sparse files as it would the real ones.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from localspec_registry import hub, library, pairing, storage
from localspec_registry.errors import (
    DownloadError,
    ModelFileError,
    ModelNotFoundError,
    StorageError,
    UnavailableError,
)
from localspec_registry.install import installer
from localspec_registry.install.select_file import Repo
from localspec_registry.library import Library, LocalModel, catalog, references
from localspec_registry.library.references import HubReference, safe_name
from localspec_registry.metadata import modelfile
from localspec_registry.progress import ignore, size_text
from localspec_registry.search import repos, summary
from localspec_registry.search.summary import ModelSummary


@dataclass(frozen=True)
class Preview:
    """A model that can be pulled, and the same model in other `formats`.

    `library` has the installed models with the stand-ins. It is None for a model that writes no
    text, and where there is a `problem`.
    """

    summary: ModelSummary
    formats: list[ModelSummary]
    library: Library | None
    problem: str = ""


@contextlib.contextmanager
def preview(name: str) -> Iterator[Preview]:
    """Takes a name that `pull` takes. A model of the catalog is described even without the hub."""
    scratch = tempfile.TemporaryDirectory(prefix="localspec-", ignore_cleanup_errors=True)
    with scratch as folder:
        stand_ins = _StandIns(Path(folder), library.scan())
        with hub.without_retries():
            if listed := catalog.find(name.strip()):
                found = _of_entry(listed[0], stand_ins)
            else:
                reference = references.parse(name.strip())
                assert reference
                found = _of_repo(reference, stand_ins)
        yield found


class _StandIns:
    """A folder of files without weights, and the library that has them."""

    def __init__(self, folder: Path, installed: Library) -> None:
        self._folder, self.installed = folder, installed
        self.library = replace(installed, models=[*installed.models], others=[*installed.others])

    def add(self, name: str, place: HubReference) -> LocalModel:
        path = self._fetch(place, Path(tempfile.mkdtemp(dir=self._folder)))
        model = LocalModel(name.lower(), path, modelfile.describe(path), "downloaded", place.repo)
        (self.library.others if model.info.unfit else self.library.models).append(model)
        return model

    def add_draft(self, name: str, place: HubReference) -> None:
        """`pull` goes on without a draft that the hub lacks, and so does this."""
        if place.file and not self.installed.find(name):
            with contextlib.suppress(UnavailableError, ModelFileError):
                self.add(name, place)

    def add_projector(self, model: LocalModel, repo: Repo, file: str) -> None:
        if projector := repos.projector_of(repo, file):
            with contextlib.suppress(UnavailableError, ModelFileError):
                place = HubReference(repo.name, None, repo.revision, projector)
                self._fetch(place, model.path.parent)

    def _fetch(self, place: HubReference, folder: Path) -> Path:
        parts = installer.locate_parts(place.repo, place.file or "", place.revision, ignore)
        paths = [folder / safe_name(part.name.rpartition("/")[2]) for part in parts]
        for part, path in zip(parts, paths, strict=True):
            try:
                with path.open("wb") as copy:
                    hub.read_header(part, ignore, copy)
                storage.extend(path, part.size)
            except OSError as error:
                raise StorageError(
                    f"Cannot keep the header of {part.name} in {self._folder.parent}: "
                    f"{error.strerror}. Set TMPDIR to a folder on another disk."
                ) from error
        return paths[0]


def _of_entry(entry: catalog.Entry, stand_ins: _StandIns) -> Preview:
    own = summary.of_entry(entry, stand_ins.installed)
    others = [each for each in catalog.find(entry.model) if each != entry]
    formats = [summary.of_entry(each, stand_ins.installed) for each in others]
    if entry.is_head:
        raise ModelNotFoundError(
            f"{entry.name} is a draft head of {size_text(entry.size)}, which cannot run alone. "
            f"Try: localspec show {entry.model}"
        )
    if entry.kind != "text":
        return Preview(own, formats, None)
    if not entry.file:
        return Preview(own, formats, None, "It is built from safetensors, so it has no header yet.")
    try:
        model = stand_ins.add(entry.name, place := repos.place_of(entry))
        for draft in (each for name in entry.drafters for each in catalog.find(name)[:1]):
            stand_ins.add_draft(draft.name, repos.place_of(draft))
        if entry.projector:
            with contextlib.suppress(UnavailableError):
                stand_ins.add_projector(model, Repo(entry.repo, place.revision, ignore), entry.file)
    except UnavailableError:
        return Preview(own, formats, None, installer.not_on_hub(entry))
    except (DownloadError, ModelFileError, StorageError) as error:
        return Preview(own, formats, None, str(error))
    return Preview(own, formats, stand_ins.library)


def _of_repo(reference: HubReference, stand_ins: _StandIns) -> Preview:
    repo = Repo(reference.repo, reference.revision, ignore)
    if not repo.ggufs:
        raise ModelNotFoundError(
            f"{repo.name} is not installed, and has no GGUF file to plan from. `localspec pull` "
            "converts some safetensors, and `localspec search` finds GGUF copies."
        )
    file = modelfile.part_names(reference.file or repo.model(reference.quant))[0]
    on_main, entry = repo.revision == "main", catalog.published_as(repo.name, file)
    if on_main and entry and entry in catalog.entries():
        return _of_entry(entry, stand_ins)
    name = repos.name_of(repo, file)
    if not on_main or name == repo.name:
        name = references.names_for(repo.name, file, repo.revision)[-1]
    model = stand_ins.add(name, replace(reference, file=file))
    if model.info.unfit not in ("", modelfile.EMBEDDER):
        raise ModelNotFoundError(f"{file} is {model.info.unfit}. Name a model instead.")
    if not model.info.unfit:
        stand_ins.add_projector(model, repo, file)
        if not pairing.built_in(model) and (head := repos.likely_head(repo, file)):
            stand_ins.add_draft(*head[:2])
        if not pairing.choose(model, stand_ins.library) and (
            draft := pairing.better_in_catalog(model, stand_ins.library)
        ):
            stand_ins.add_draft(draft.name, repos.place_of(draft))
    own = summary.of_installed(model, pairing.choose(model, stand_ins.library))
    own = replace(own, installed=False)
    others = {repos.name_of(repo, each): repo.size(each) for each in repos.model_files(repo)}
    formats = [
        replace(own, name=other, size=size, pair_size=own.pair_size - own.size + size)
        for other, size in sorted(others.items(), key=lambda item: item[1])
        if on_main and other not in (name, repo.name)
    ]
    return Preview(own, formats, None if model.info.unfit else stand_ins.library)
