"""Selects the file of a repo that a tag means, and chooses that file's local name."""

from collections.abc import Iterator

from localspec_registry import hub, library
from localspec_registry.errors import ModelFileError, ModelNotFoundError
from localspec_registry.install import installer
from localspec_registry.library import index, references
from localspec_registry.library.references import HubReference
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.modelfile import EMBEDDER, ModelInfo
from localspec_registry.progress import Report

_PREFERRED = ("q4_k_m", "q4_k_s", "q4_0", "q4_k_xl", "mxfp4", "q5_k_m", "q8_0")


class Repo:
    """The file listing of a hub repo. `ggufs` has each GGUF model's first part, shortest first."""

    def __init__(self, name: str, revision: str, report: Report) -> None:
        self.name, self.revision, self._report = name, revision, report
        self.files = hub.list_files(name, revision, report)
        ggufs = {modelfile.part_names(f)[0] for f in self.files if f.lower().endswith(".gguf")}
        self.ggufs = sorted(ggufs, key=lambda file: (len(file), file))
        self._unfit: dict[str, str] = {}

    def model(self, tag: str | None) -> str:
        """The model file for a tag. Headers are read, as a model's name may look like a head's."""
        if not self.ggufs:
            raise ModelNotFoundError(f"{self.name} has no GGUF file. Look for a GGUF copy of it.")
        if file := next(self._models(tag), None):
            return file
        others = [file for file in self.ggufs if self._unfit.get(file, "") in ("", EMBEDDER)]
        if tag and others:
            plainest = min(map(modelfile.sidecar_words, others))
            others = [file for file in others if modelfile.sidecar_words(file) == plainest]
            tags = ", ".join(dict.fromkeys(map(modelfile.quant, others)))
            raise ModelNotFoundError(f"{self.name} has no {tag} model. Choose from: {tags}.")
        first = self.ggufs[0]
        raise ModelNotFoundError(
            f"{self.name} has no model: {first} is {self._unfit[first]}. To fetch that, pull "
            f"https://huggingface.co/{self.name}/blob/{self.revision}/{first}"
        )

    def size(self, file: str) -> int:
        return sum(self.files.get(part, 0) for part in modelfile.part_names(file))

    def local_name(self, file: str) -> str:
        """The file's name here. Only the file that a tag selects gets the short `REPO:TAG`."""
        names = references.names_for(self.name, file, self.revision)
        if next(self._models(modelfile.quant(file)), None) != file:
            names = [name for name in names if "/" not in name or name == names[-1]]
        return free_name(HubReference(self.name, None, self.revision, file), names)

    def _models(self, tag: str | None) -> Iterator[str]:
        for file in best_first(self.ggufs, tag):
            if file not in self._unfit:
                self._unfit[file] = self._read(file)
            if self._unfit[file] in ("", EMBEDDER):
                yield file

    def _read(self, file: str) -> str:
        try:
            return ModelInfo.of(headers(self.name, file, self.revision, self._report), 0).unfit
        except ModelFileError:
            if modelfile.sidecar_words(file):
                return "not a model"
            raise


def best_first(files: list[str], tag: str | None) -> list[str]:
    """The files that a tag may mean, as far as their names tell."""

    def rank(file: str) -> tuple[bool, int, int]:
        place = [*_PREFERRED, quant := modelfile.quant(file)].index(quant)
        beside = modelfile.sidecar_words(file)
        if tag:
            path = modelfile.stem(file).lower()
            return not (path.endswith(tag) or path.startswith(f"{tag}/")), 0, beside
        return "mmproj" in file.lower(), place, beside

    return [file for file in sorted(files, key=rank) if not tag or references.has_tag(file, tag)]


def headers(repo: str, file: str, revision: str, report: Report) -> list[Header]:
    parts = installer.locate_parts(repo, file, revision, report)
    return [hub.read_header(part, report) for part in parts]


def free_name(source: HubReference, names: list[str]) -> str:
    """The name that this file has here already, or else the first that no other file has."""
    installed, records = library.scan(), index.read()
    for name, record in records.items():
        if record.origin == "downloaded" and library.source_of(name, record).is_from(source):
            return name
    if same := [model.name for model in installed.everything if model.source.is_from(source)]:
        return same[0]
    return library.unused_name(names, {*records, *(model.name for model in installed.everything)})
