"""Fetches what comes along with a pulled model: its projector, and a head or a draft model."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from localspec_registry import hub, library, pairing
from localspec_registry.convert import Quantiser, tokenizer
from localspec_registry.errors import (
    LocalspecError,
    ModelFileError,
    UnavailableError,
    UnreachableError,
)
from localspec_registry.hub.download import download
from localspec_registry.install import installer, removal, select_file
from localspec_registry.library import LocalModel, catalog, index, projectors, references
from localspec_registry.library.references import HubReference
from localspec_registry.metadata import heads, model_arch, modelfile
from localspec_registry.metadata.modelfile import sidecar_words, subject
from localspec_registry.metadata.vocabulary import Vocabulary, compare
from localspec_registry.pairing import priors
from localspec_registry.progress import Progress, Report

# Each file that is considered costs the download of its header.
_MOST_TRIED = 6

T = TypeVar("T")


class ExtrasPuller:
    """Finds and installs one target's extras.

    Whatever the hub does not have is recorded in the index, so that a second pull needs no network.
    """

    def __init__(self, target: LocalModel, report: Report) -> None:
        self._target, self._report, self._offline = target, report, False
        self._revision = (target.source.revisions or ("main",))[0] if target.owned else "main"

    def projector(self) -> None:
        if self._target.origin == "downloaded" and not projectors.find(self._target):
            self._try_optional("a projector", self._projector_in_repo)

    def head(self) -> LocalModel | None:
        """The target's head: an installed one, else the catalog's, else one from its own repo."""
        target = self._target
        for model in pairing.usable(target, library.scan()):
            own = pairing.is_head(model) and priors.is_made_for(model, target)
            if own and (model.path == target.path or installer.intact(model.name, self._report)):
                return model
        for entry in [head for listed in catalog.find(target.name)[:1] for head in listed.heads]:
            source = HubReference(entry.repo, None, entry.revision or "main", entry.file)
            fetch = functools.partial(self._fetch_head, entry.name, source)
            if head := self._try_optional(entry.name, fetch):
                return head
        return self._try_optional("a head", self._head_in_repo)

    def draft_model(self, quantise: Quantiser, build: bool) -> LocalModel | None:
        target, installed = self._target, library.scan()
        if listed := catalog.find(target.name):
            entry = catalog.find(listed[0].draft)[0] if listed[0].draft else None
            # The catalog may prefer another format than it did when this model was first pulled.
            record = index.read().get(target.name)
            earlier = installed.get(record.draft) if record and record.draft else None
            if entry and earlier and earlier.name != entry.name:
                self._note(f"Keeping the draft {earlier.name}.")
                return earlier
        elif models := [m for m in pairing.usable(target, installed) if not pairing.is_head(m)]:
            if not (models[0].owned and (same := catalog.find(models[0].name))):
                return models[0]
            entry = same[0]
        else:
            entry = _search_catalog(target, self._report)
        if entry is None:
            return None
        build &= bool(entry.source)
        return self._install_as_draft(
            "draft", lambda: installer.install_entry(entry, self._report, quantise, build)
        )

    def _try_optional(self, what: str, fetch: Callable[[], T | None]) -> T | None:
        """Calls `fetch`, unless `what` is known to be missing. A failure is only reported."""
        target, record = self._target, index.read().get(self._target.name)
        if self._offline or (record and what in record.lacks):
            return None
        try:
            if found := fetch():
                return found
        except LocalspecError as error:
            self._note(f"Going on without {what} for {target.name}. {error}")
            self._offline = isinstance(error, UnreachableError)
            if not isinstance(error, UnavailableError | ModelFileError):
                return None
        if record and target.origin == "downloaded":
            index.change(target.name, lacks=[*record.lacks, what])
        return None

    def _projector_in_repo(self) -> str | None:
        target = self._target
        for file in projectors.best_first(self._files, target.path.name)[:_MOST_TRIED]:
            headers = select_file.headers(target.repo, file, self._revision, self._report)
            if modelfile.ModelInfo.of(headers, 0).unfit == modelfile.PROJECTOR:
                installer.install_projector(target, file, self._revision, self._report)
                return file
        return None

    def _head_in_repo(self) -> LocalModel | None:
        target = self._target
        ours, files = target.source.file or target.path.name, self._files
        # Where the models have `MTP` in their names, a head has such a word once more.
        sidecars = {file for file in files if sidecar_words(file) > sidecar_words(ours)}
        other_models = {subject(file) for file in set(files) - sidecars} - {subject(ours), ""}
        beside = [
            f for f in sidecars if subject(f) not in other_models and "mmproj" not in f.lower()
        ]
        beside.sort(key=lambda file: (modelfile.quant(file) != "q8_0", len(file), file))
        for file in beside[:_MOST_TRIED]:
            name = references.names_for(target.repo, file, self._revision)[-1]
            source = HubReference(target.repo, None, self._revision, file)
            if not catalog.published_as(target.repo, file) or not catalog.find(target.name):
                with contextlib.suppress(ModelFileError):
                    if head := self._fetch_head(name, source):
                        return head
        return None

    def _fetch_head(self, name: str, source: HubReference) -> LocalModel | None:
        assert source.file
        target, repo, file = self._target, source.repo, source.file
        headers = select_file.headers(repo, file, source.revision, self._report)
        if modelfile.ModelInfo.of(headers, 0).unfit != modelfile.HEAD:
            return None
        ours, theirs = model_arch.describe(target.path), model_arch.ModelArch.of(headers)
        if reason := heads.incompatibility(ours, theirs):
            self._note(f"The head {file} does not fit {target.name}: {reason}.")
            return None
        name = select_file.free_name(source, [name])
        head = self._install_as_draft(
            "head",
            lambda: installer.install_published(name, repo, file, self._report, source.revision),
        )
        [candidate] = pairing.ranked(target, [head])
        if candidate.usable:
            return head
        self._note(f"The head {file} is of no use to {target.name}: {candidate.reason}.")
        if candidate.vocab.match == "none":
            index.change(target.name, head=None)
            removal.remove_if_unwanted(head.name)
        return None

    def _install_as_draft(self, role: str, fetch: Callable[[], LocalModel]) -> LocalModel:
        """Installs a draft that will be removed with the target, unless it was here before."""
        before = index.read()
        model = fetch()
        index.change(self._target.name, **{role: model.name})
        if model.name not in before:
            index.change(model.name, asked=False)
        return model

    @functools.cached_property
    def _files(self) -> list[str]:
        if not self._target.repo or self._target.origin == "built":
            return []
        try:
            return select_file.Repo(self._target.repo, self._revision, self._report).ggufs
        except UnavailableError:
            return []

    def _note(self, text: str) -> None:
        self._report(Progress("note", text))


def _search_catalog(target: LocalModel, report: Report) -> catalog.Entry | None:
    """The likeliest catalog draft that proves to match, before any weights are fetched."""
    ours = target.info
    words = f"{target.name} {ours.title}".lower()

    def rank(entry: catalog.Entry) -> tuple[bool, int, int]:
        return (
            entry.vocabulary_key != ours.vocabulary_key,
            abs(entry.vocabulary_size - ours.vocabulary_size) // 1024,
            -len(entry.family) if entry.family in words else 0,
        )

    for entry in sorted(catalog.drafts(), key=rank):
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
    """An entry's vocabulary and size, from its GGUF header or else from `tokenizer.json`."""
    try:
        file = installer.locate_parts(entry.repo, entry.file, entry.revision, report)[0]
        return Vocabulary.of(hub.read_header(file, report)), file.size
    except UnavailableError:
        if not entry.source:
            raise
    file = hub.locate(entry.source, "tokenizer.json", "main", report)
    with tempfile.TemporaryDirectory() as folder:
        return tokenizer.read_vocabulary(download([file], Path(folder), report)[0]), entry.size
