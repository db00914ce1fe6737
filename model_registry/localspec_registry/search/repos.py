"""Tells from a repo's list of files which models it has, and which head may come with one."""

import re

from localspec_registry.install import head_files, select_file
from localspec_registry.install.select_file import Repo
from localspec_registry.library import catalog, projectors, references
from localspec_registry.library.references import HubReference
from localspec_registry.metadata import modelfile

# Beside its active parameters, a token reads the output matrix and layers that are kept finer.
_ACTIVE_OVERHEAD = 1.2


def model_files(repo: Repo) -> list[str]:
    """The files that are named like models, with the one that `pull` would take first."""
    files = [file for file in repo.ggufs if not re.search("(?i)mmproj|imatrix", file)]
    plainest = min(map(modelfile.sidecar_words, files), default=0)
    files = [file for file in files if modelfile.sidecar_words(file) == plainest]
    return select_file.best_first(files, None)


def name_of(repo: Repo, file: str) -> str:
    """A name that `pull` takes for the file, and that a shell leaves alone; or else the repo's."""
    for tag in (modelfile.quant(file), modelfile.stem(file).replace("/", "-").lower()):
        means_it = select_file.best_first(model_files(repo), tag)[:1] == [file]
        if means_it and references.parse(name := f"{repo.name}:{tag}"):
            return name
    return repo.name


def projector_of(repo: Repo, file: str) -> str | None:
    return next(iter(projectors.best_first(repo.ggufs, file.rpartition("/")[2])), None)


def likely_head(repo: Repo, file: str) -> tuple[str, HubReference, int] | None:
    """The name, the place and the size of the first head that `pull` would try, if it sees one."""
    if beside := head_files.beside_model(repo.ggufs, file):
        place = HubReference(repo.name, None, repo.revision, beside[0])
        return references.names_for(repo.name, beside[0])[-1], place, repo.size(beside[0])
    if relative := catalog.named_in(file):
        return relative.heads[0].name, place_of(relative.heads[0]), relative.heads[0].size
    return None


def place_of(entry: catalog.Entry) -> HubReference:
    return HubReference(entry.repo, None, entry.revision or "main", entry.file)


def likely_active_share(name: str, architecture: str) -> float:
    """From a name such as 30B-A3B, or else from the catalog's mixtures of the same architecture."""
    sizes = re.search(r"(?i)(\d+(?:\.\d+)?)b[-_]a(\d+(?:\.\d+)?)b", name)
    if sizes and 0 < float(sizes[2]) < float(sizes[1]):
        return min(1.0, _ACTIVE_OVERHEAD * float(sizes[2]) / float(sizes[1]))
    alike = [entry for entry in catalog.entries() if entry.architecture == architecture]
    return max((entry.active_share for entry in alike), default=1.0)
