"""One command for a pair: the target, then a draft that suits it."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

from localspec_registry import catalog, hub, index, install, library, modelfile, pairing, references
from localspec_registry.convert import tokenizer
from localspec_registry.download import download
from localspec_registry.errors import (
    DownloadError,
    LocalspecError,
    ModelFileError,
    ModelNotFoundError,
    UnavailableError,
)
from localspec_registry.library import LocalModel
from localspec_registry.progress import Progress, Report
from localspec_registry.references import HubReference
from localspec_registry.vocabulary import Vocabulary, compare

_PREFERRED = ("q4_k_m", "q4_k_s", "q4_0", "q5_k_m", "q8_0")


@dataclass(frozen=True)
class Pair:
    """What `pull` installed. Each model has a full `name` and a `path`."""

    target: LocalModel
    draft: LocalModel | None


def pull(name: str, report: Report, with_draft: bool = True, build: bool = False) -> Pair:
    name = name.strip()
    listed = catalog.find(name)
    if listed:
        target = install.install_entry(listed[0], report, build)
    elif reference := references.parse(name):
        target = _pull_from_hub(name, reference, report, build)
    else:
        raise ModelNotFoundError(
            f"The catalog has no model called {name}.{catalog.suggest(name)} "
            "See `localspec catalog`, or give OWNER/REPO or a huggingface.co link."
        )
    if not with_draft or target.facts.unfit:
        return Pair(target, None)
    try:
        draft = _pull_draft(target, report, build)
    except LocalspecError as error:
        raise DownloadError(
            f"{target.name} is installed and usable, but its draft is not. {error}"
        ) from error
    if draft is None:
        report(Progress("note", f"No smaller model suits {target.name}; it will run on lookup."))
        return Pair(target, None)
    with index.editing() as records:
        if target.name in records:
            records[target.name] = dataclasses.replace(records[target.name], draft=draft.name)
    return Pair(target, draft)


def _pull_from_hub(text: str, reference: HubReference, report: Report, build: bool) -> LocalModel:
    installed = library.scan()
    for name in [] if build else library.meanings_of(text, installed):
        if model := installed.get(name):
            report(Progress("note", f"{name} is already installed."))
            return model
    repo, revision = reference.repo, reference.revision
    file = reference.file
    if not file and not build:
        file = _choose_file(reference, hub.list_files(repo, revision, report))
    if file and not build:
        file = modelfile.part_names(file)[0]
        name = references.name_for(repo, file)
        return install.install_published(name, repo, file, report, revision)
    quant = reference.quant or "q4_k_m"
    return install.install_built(f"{repo}:{quant}".lower(), repo, revision, quant, report)


def _choose_file(reference: HubReference, files: list[str]) -> str | None:
    """The GGUF file that the reference means, or None if the repo has only safetensors."""
    by_quant: dict[str, str] = {}
    for file in sorted(files, key=len):
        sidecar = any(word in file.lower() for word in ("mmproj", "imatrix"))
        if file.lower().endswith(".gguf") and not sidecar:
            by_quant.setdefault(modelfile.quant(file), file)
    if not by_quant:
        if any(file.endswith(".safetensors") for file in files):
            return None
        raise ModelNotFoundError(f"{reference.repo} has no GGUF file. Look for a GGUF copy of it.")
    for quant in [reference.quant] if reference.quant else [*_PREFERRED, *by_quant]:
        if quant in by_quant:
            return by_quant[quant]
    raise ModelNotFoundError(
        f"{reference.repo} has no {reference.quant} file. Choose from: {', '.join(by_quant)}."
    )


def _pull_draft(target: LocalModel, report: Report, build: bool) -> LocalModel | None:
    if listed := catalog.find(target.name):
        entry = catalog.find(listed[0].draft)[0] if listed[0].draft else None
        # The catalog may prefer another format than it did when this model was first pulled.
        record = index.read().get(target.name)
        earlier = library.scan().get(record.draft) if record and record.draft else None
        if entry and earlier and earlier.name != entry.name:
            report(Progress("note", f"Keeping the draft {earlier.name}."))
            return earlier
    elif chosen := pairing.choose(target, library.scan()):
        return chosen[0]
    else:
        entry = _search_catalog(target, report)
    return install.install_entry(entry, report, build and bool(entry.source)) if entry else None


def _search_catalog(target: LocalModel, report: Report) -> catalog.Entry | None:
    """The likeliest catalog draft that proves to match, before any weights are fetched."""
    ours = target.facts
    words = f"{target.name} {ours.title}".lower()

    def unlikeliness(entry: catalog.Entry) -> tuple[bool, int, int]:
        return (
            entry.vocabulary_key != ours.vocabulary_key,
            abs(entry.vocabulary_size - ours.vocabulary_size) // 1024,
            -len(entry.family) * (entry.family in words),
        )

    for entry in sorted(catalog.drafts(), key=unlikeliness):
        report(Progress("note", f"Checking the vocabulary of {entry.name}."))
        try:
            theirs, size = _remote_vocabulary(entry, report)
        except (UnavailableError, ModelFileError):
            continue
        if compare(pairing.vocabulary_of(target), theirs).match != "none":
            if 5 * size <= 3 * ours.size:
                return entry
            break
    return None


def _remote_vocabulary(entry: catalog.Entry, report: Report) -> tuple[Vocabulary, int]:
    """An entry's vocabulary and size, from its header or else from its maker's tokenizer."""
    assert entry.repo
    assert entry.file
    try:
        file = install.locate_parts(entry.repo, entry.file, entry.revision, report)[0]
        return Vocabulary.of(hub.read_header(file, report)), file.size
    except UnavailableError:
        if not entry.source:
            raise
    file = hub.locate(entry.source, "tokenizer.json", "main", report)
    with tempfile.TemporaryDirectory() as folder:
        return tokenizer.read_vocabulary(download([file], Path(folder), report)[0]), entry.size
