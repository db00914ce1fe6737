"""The models on this machine, and which of them a name means."""

import os
from dataclasses import dataclass
from pathlib import Path

from localspec_registry import catalog, discovery, index, modelfile, references
from localspec_registry.errors import ModelFileError, ModelNotFoundError
from localspec_registry.modelfile import Facts

ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class LocalModel:
    """A whole GGUF file on this machine: its full `name` and the `path` of its first part."""

    name: str
    path: Path
    facts: Facts
    origin: str = "path"
    repo: str = ""
    changed: bool = False

    @property
    def owned(self) -> bool:
        return self.origin in index.OWNED


@dataclass(frozen=True)
class Broken:
    name: str
    path: Path
    problem: str


@dataclass(frozen=True)
class Library:
    """`others` are whole files that cannot generate text, such as projectors."""

    models: list[LocalModel]
    others: list[LocalModel]
    broken: list[Broken]

    def get(self, name: str) -> LocalModel | None:
        return next((model for model in self.models if model.name == name), None)


def scan() -> Library:
    """Reads only the headers of files that are new or changed, and never the network."""
    records = index.read()
    found = [discovery.Found(name, r.location, r.origin, r.repo) for name, r in records.items()]
    seen = {os.path.realpath(item.path) for item in found}
    for item in discovery.discover():
        if (real := os.path.realpath(item.path)) not in seen:
            seen.add(real)
            found.append(item)
    library, taken = Library([], [], []), set[str]()
    for item, facts in zip(found, modelfile.describe_all(item.path for item in found), strict=True):
        if isinstance(facts, ModelFileError):
            library.broken.append(Broken(item.name, item.path, str(facts)))
            continue
        # A projector must not take the name of the model that it lies beside.
        wanted = modelfile.stem(item.path.name).lower() if facts.unfit else item.name
        name = unused_name(wanted, taken)
        taken.add(name)
        record = records.get(name)
        changed = bool(
            record and record.location == item.path and record.stamp != modelfile.stamp(item.path)
        )
        model = LocalModel(name, item.path, facts, item.origin, item.repo, changed)
        (library.others if facts.unfit else library.models).append(model)
    library.models.sort(key=lambda model: model.name)
    return library


def unused_name(name: str, taken: set[str]) -> str:
    numbered = (f"{name}~{number}" for number in range(2, len(taken) + 3))
    return name if name not in taken else next(n for n in numbered if n not in taken)


def resolve(name: ModelName, library: Library | None = None) -> LocalModel:
    """The model that a catalog name, hub name, link or path means."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ModelNotFoundError(f"{name!r} is not a model's name or path. Try 'smollm2'.")
    library = library or scan()
    text = os.fspath(name)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if isinstance(name, str):
        everything = {model.name: model for model in library.others + library.models}
        meanings = meanings_of(text, library)
        if known := next((everything[n] for n in meanings if n in everything), None):
            return known
        if broken := next((item for item in library.broken if item.name in meanings), None):
            raise ModelFileError(broken.problem)
        if not os.path.isfile(path) and (catalog.find(text) or not os.path.isdir(path)):
            raise _not_found(text, library)
    return _at_path(path, library)


def meanings_of(text: str, library: Library) -> list[str]:
    """The full names that `text` may stand for, the likeliest first."""
    names = [text.lower(), *(entry.name for entry in catalog.find(text))]
    if reference := references.parse(text):
        repo = reference.repo.lower()
        if reference.file:
            return [references.name_for(repo, modelfile.part_names(reference.file)[0])]
        from_repo = [model.name for model in library.models if model.repo.lower() == repo]
        from_repo.sort(key=lambda name: not name.endswith("q4_k_m"))
        suffixes = (f":{reference.quant}", f"-{reference.quant}") if reference.quant else ""
        names += [name for name in from_repo if name.endswith(suffixes)]
    return names


def _at_path(path: Path, library: Library) -> LocalModel:
    if os.path.isdir(path):
        raise ModelFileError(
            f"{path} is a folder. Name a .gguf file, or run: localspec import {path}"
        )
    path = modelfile.parts(path)[0]
    known = next((model for model in library.models if model.path == path), None)
    return known or LocalModel(modelfile.stem(path.name), path, modelfile.describe(path))


def _not_found(text: str, library: Library) -> ModelNotFoundError:
    if catalog.find(text) or references.parse(text):
        return ModelNotFoundError(f"{text} is not installed. Get it with: localspec pull {text}")
    if text.lower().endswith(".gguf") or os.sep in text:
        return ModelNotFoundError(f"There is no file {text}. Check the path.")
    hint = catalog.suggest(text, (model.name for model in library.models))
    return ModelNotFoundError(
        f"There is no model called {text}.{hint} See `localspec list` and `localspec catalog`."
    )
