"""Lists the models on this machine, and resolves a name, link or path to one of them."""

import itertools
import os
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from localspec_registry.errors import LocalspecError, ModelFileError, ModelNotFoundError
from localspec_registry.library import catalog, discovery, index, references
from localspec_registry.library.discovery import ModelSource
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.modelfile import EMBEDDER, HEAD, ModelInfo

ModelName = str | os.PathLike[str]
# The coarsest timestamps that a file system has, which are FAT's.
TIMESTAMP_SECONDS = 2.0


@dataclass(frozen=True)
class LocalModel:
    """A whole GGUF file on this machine: its full `name` and the `path` of its first part."""

    name: str
    path: Path
    info: ModelInfo
    origin: str = "path"
    repo: str = ""
    changed: bool = False
    source: ModelSource = field(default=ModelSource([], Path(), ""), compare=False, repr=False)

    @property
    def owned(self) -> bool:
        return self.origin in index.OWNED


@dataclass(frozen=True)
class BrokenModel:
    """A model or a folder that cannot be read, and the `problem` in a sentence for the user."""

    name: str
    path: Path
    problem: str


@dataclass(frozen=True)
class Library:
    """The result of a scan: the `models` that generate text, `others` such as heads, and `broken`.

    `aliases` are further names of listed models, as where two of Ollama's tags are the same.
    """

    models: list[LocalModel]
    others: list[LocalModel]
    broken: list[BrokenModel]
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def everything(self) -> list[LocalModel]:
        return self.models + self.others

    @property
    def heads(self) -> list[LocalModel]:
        return [model for model in self.others if model.info.unfit == HEAD]

    @property
    def embedders(self) -> list[LocalModel]:
        return [model for model in self.others if model.info.unfit == EMBEDDER]

    def get(self, name: str) -> LocalModel | None:
        """The model of this full name, if it generates text. `find` looks at the others too."""
        return next((model for model in self.models if model.name == name), None)

    def find(self, name: str) -> LocalModel | None:
        return next((model for model in self.everything if model.name == name), None)

    def subset(self, names: Container[str]) -> "Library":
        models = [model for model in self.models if model.name in names]
        return Library(models, [model for model in self.others if model.name in names], [])


def scan() -> Library:
    """Lists all models. It reads the headers only of new or changed files, and works offline."""
    records, refusals = index.read(), list[OSError]()
    listed = [source_of(name, record) for name, record in records.items()]
    listed += discovery.discover(refusals.append)
    library = Library([], [], list(dict.fromkeys(map(unreadable, refusals))))
    taken, name_of = set(records), dict[object, str]()
    described = modelfile.describe_all(source.path for source in listed)
    for number, (source, info) in enumerate(zip(listed, described, strict=True)):
        real, record = (os.path.realpath(source.path), source.variant), None
        if number < len(records):
            name, record = source.names[0], records[source.names[0]]
        elif real in name_of:
            library.aliases.update({n: name_of[real] for n in source.names if n not in taken})
            taken.update(source.names)
            continue
        else:
            # A projector or a head must not take the name of the model that it lies beside.
            is_sidecar = isinstance(info, ModelInfo) and info.unfit not in ("", EMBEDDER)
            stem = modelfile.stem(source.path.name).lower()
            names = [stem] if is_sidecar and source.repo else source.names
            taken.add(name := unused_name(names, taken))
            library.aliases.setdefault(source.names[-1], name)
        name_of.setdefault(real, name)
        if isinstance(info, ModelFileError):
            library.broken.append(BrokenModel(name, source.path, str(info)))
            continue
        changed = bool(record and record.stamp != modelfile.stamp(source.path))
        model = LocalModel(name, source.path, info, source.origin, source.repo, changed, source)
        (library.others if info.unfit else library.models).append(model)
    for models in (library.models, library.others):
        models.sort(key=lambda model: model.name)
    return library


def is_unchanged_since(model: LocalModel, when: float) -> bool:
    """Whether a scan that began at that time is still right about the model, by a few files."""
    files = [*modelfile.parts(model.path), model.path.parent]
    files += [model.source.pointer] if model.source.pointer else []
    files += filter(os.path.exists, [index.file_path()])
    try:
        stats = [file.stat() for file in files]
    except OSError:
        return False
    return all(max(stat.st_mtime, stat.st_ctime) < when - TIMESTAMP_SECONDS for stat in stats)


def source_of(name: str, record: index.LibraryEntry) -> ModelSource:
    revisions = (record.revision,) if record.revision else ()
    return ModelSource([name], record.location, record.origin, record.repo, record.file, revisions)


def unreadable(error: OSError) -> BrokenModel:
    wanted, remedy = Path(error.filename), "Give yourself the right to read it"
    # Nothing below a closed folder can be seen to exist.
    path = next(filter(os.path.exists, (wanted, *wanted.parents)))
    if any(map(wanted.is_relative_to, discovery.OLLAMA_SERVICES)):
        remedy = "Run `sudo usermod -aG ollama $USER` and log in again"
    return BrokenModel(
        str(path), path, f"{path} may not be read, so no model in it is listed. {remedy}."
    )


def unused_name(names: list[str], taken: Container[str]) -> str:
    numbered = (f"{names[-1]}~{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(names, numbered) if name not in taken)


def name_taken(name: str) -> LocalspecError:
    return LocalspecError(
        f"Another model is called {name}. Choose another name, or first run: localspec rm {name}"
    )


def resolve(name: ModelName, library: Library | None = None) -> LocalModel:
    """The model that a catalog name, hub name, link or path means."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ModelNotFoundError(f"{name!r} is not a model's name or path. Try 'smollm2'.")
    library = library or scan()
    text = os.fspath(name)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if isinstance(name, str):
        everything = {model.name: model for model in library.everything}
        names = candidate_names(text, library)
        if known := next((everything[n] for n in names if n in everything), None):
            return known
        if broken := next((item for item in library.broken if item.name in names), None):
            raise ModelFileError(broken.problem)
        if not os.path.isfile(path) and (catalog.find(text) or not os.path.isdir(path)):
            raise _not_found(text, library)
    return _at_path(path, library)


def candidate_names(text: str, library: Library, strict: bool = False) -> list[str]:
    """The full names that `text` may stand for, the likeliest first.

    If `strict`, a repo's name means only a file that the same name would choose on the hub.
    """
    text, names = text.strip(), [text.strip().lower()]
    for entry in catalog.find(text):
        names += [entry.name, *copies_of(entry, library)]
    if names[0].startswith("ollama/"):
        names.append(f"{names[0]}:latest")
    names += [library.aliases[name] for name in names if name in library.aliases]
    if not (reference := references.parse(text)):
        return names
    if reference.file:
        same = [model for model in library.everything if model.source.is_from(reference)]
        same.sort(key=lambda model: not model.source.revisions)
        file = modelfile.part_names(reference.file)[0]
        broken = [item.name for item in library.broken if item.path.name == Path(file).name]
        possible = references.names_for(reference.repo, file, reference.revision)
        return [model.name for model in same] + [name for name in broken if name in possible]
    tag, ranked = reference.quant, []
    for model in library.models + library.embedders:
        file, revisions = model.source.file or model.path.name, model.source.revisions
        same_repo = model.repo.lower() == reference.repo.lower()
        if not same_repo or (tag and not references.has_tag(file, tag)):
            continue
        # A file has a longer name only where its quantisation, as a tag, means another file.
        quant = modelfile.quant(file)
        has_long_name = (
            "/" in model.name and model.name.partition("@")[0].rpartition(":")[2] != quant
        )
        other_revision = bool(revisions) and reference.revision not in revisions
        if not (strict and (other_revision or (has_long_name and tag in (None, quant)))):
            ranked.append((other_revision, has_long_name, quant != "q4_k_m", len(file), model.name))
    in_repo = [name for *_, name in sorted(ranked)]
    return in_repo + names if reference.revision != "main" else names + in_repo


def copies_of(entry: catalog.Entry, library: Library) -> list[str]:
    """The names of the entry's files here. One that predates the entry has its repo's name."""
    files = [
        references.HubReference(each.repo, None, revision, each.file)
        for each in (entry, *entry.fallbacks)
        for revision in ("main", each.revision)
        if each.file
    ]
    return [m.name for m in library.everything if any(map(m.source.is_from, files))]


def _at_path(path: Path, library: Library) -> LocalModel:
    if os.path.isdir(path):
        raise ModelFileError(
            f"{path} is a folder. Name a .gguf file, or run: localspec import {path}"
        )
    path = modelfile.parts(path)[0]
    known = [model for model in library.everything if model.path == path]
    if plain := [model for model in known if not model.source.variant]:
        return plain[0]
    # Several of Ollama's models may share these weights, so a path brings only their projector.
    source = ModelSource([], path, "")
    if known and (manifest := known[0].source.manifest):
        projectors = tuple(("projector", file) for file in manifest.files("projector"))
        source = source._replace(manifest=replace(manifest, layers=projectors, config=None))
    return LocalModel(modelfile.stem(path.name), path, modelfile.describe(path), source=source)


def _not_found(text: str, library: Library) -> ModelNotFoundError:
    if text.lower().startswith("ollama/"):
        hint = catalog.suggest(text, (model.name for model in library.everything))
        refused = [item.problem for item in library.broken if item.name == str(item.path)]
        return ModelNotFoundError(
            " ".join([f"Ollama has no model called {text}.{hint} See `localspec list`.", *refused])
        )
    in_ollama = any(map(library.find, candidate_names(f"ollama/{text}", library)))
    if catalog.find(text) or references.parse(text):
        get = f"Name ollama/{text} for Ollama's copy, or get" if in_ollama else "Get"
        return ModelNotFoundError(f"{text} is not installed. {get} it with: localspec pull {text}")
    if in_ollama:
        return ModelNotFoundError(f"{text} is a model of Ollama's. Name it ollama/{text}.")
    if text.lower().endswith(".gguf") or os.path.dirname(text):
        return ModelNotFoundError(f"There is no file {text}. Check the path.")
    hint = catalog.suggest(text, (model.name for model in library.models))
    return ModelNotFoundError(
        f"There is no model called {text}.{hint} See `localspec list` and `localspec search`."
    )
