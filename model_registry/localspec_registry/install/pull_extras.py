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
    NotOnHubError,
    UnavailableError,
    UnreachableError,
)
from localspec_registry.hub.download import download
from localspec_registry.install import head_files, installer, removal, select_file
from localspec_registry.library import LocalModel, catalog, index, projectors, references
from localspec_registry.library.references import HubReference
from localspec_registry.metadata import heads, model_arch, modelfile
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.vocabulary import Vocabulary, compare
from localspec_registry.pairing import priors
from localspec_registry.progress import Progress, Report

# Each file that is considered costs the download of its header.
_MOST_TRIED, _MOST_TRIED_IN_SIBLING = 6, 2

T = TypeVar("T")


class ExtrasPuller:
    """Finds and installs one target's extras.

    Whatever the hub does not have is recorded in the index, so that a second pull needs no network.
    """

    def __init__(self, target: LocalModel, report: Report) -> None:
        self._target, self._report, self._offline = target, report, False
        self._revision = (target.source.revisions or ("main",))[0] if target.owned else "main"
        self._file = target.source.file or target.path.name

    def projector(self) -> None:
        if self._target.origin == "downloaded" and not projectors.find(self._target):
            self._try_optional("a projector", self._projector_in_repo)

    def head(self) -> LocalModel | None:
        """The target's head: an installed one, else the first that the hub turns out to have."""
        target, record = self._target, index.read().get(self._target.name)
        listed = next(iter(catalog.find(target.name)), None) or catalog.published_as(
            target.repo, target.source.file
        )
        built_in = None
        for model in pairing.usable(target, library.scan()):
            came_with_it = record and record.head == model.name
            own = pairing.is_head(model) and (came_with_it or priors.is_made_for(model, target))
            if model.path == target.path:
                built_in = model
            elif own and installer.intact(model.name, self._report):
                return model
        if built_in:
            second = listed and listed.second_head and self._catalog_head(listed, most=1)
            if not second:
                return built_in
            self._note(
                f"{target.name} also has a built-in head. "
                "localspec measures both as you use it, and loads the better one."
            )
            return second
        return (
            self._catalog_head(listed)
            or self._try_optional("a head", self._head_in_repo)
            or self._try_optional("a head from another repo", self._head_in_siblings)
            or (None if listed else self._catalog_head(catalog.named_in(self._file)))
        )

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

    def _catalog_head(
        self, model: catalog.Entry | None, most: int | None = None
    ) -> LocalModel | None:
        for entry in model.heads[:most] if model else ():
            if head := self._try_optional(entry.name, functools.partial(self._fetch_entry, entry)):
                return head
        return None

    def _fetch_entry(self, entry: catalog.Entry) -> LocalModel | None:
        try:
            return self._fetch_head(entry.name, entry.repo, entry.file, entry.revision)
        except NotOnHubError as error:
            raise NotOnHubError(installer.not_on_hub(entry)) from error

    def _head_in_repo(self) -> LocalModel | None:
        repo, listed = self._target.repo, catalog.find(self._target.name)
        tried = [head for model in listed[:1] for head in model.heads]
        for file in head_files.beside_model(self._files, self._file)[:_MOST_TRIED]:
            name = references.names_for(repo, file, self._revision)[-1]
            if (entry := catalog.published_as(repo, file)) not in tried:
                with contextlib.suppress(ModelFileError):
                    name = entry.name if entry and self._revision == "main" else name
                    if head := self._fetch_head(name, repo, file, self._revision):
                        return head
        return None

    def _head_in_siblings(self) -> LocalModel | None:
        for repo in head_files.sibling_repos(self._target.repo) if self._files else ():
            try:
                files = select_file.Repo(repo, "main", self._report).ggufs
            except UnavailableError:
                continue
            for file in head_files.in_sibling(files, self._file)[:_MOST_TRIED_IN_SIBLING]:
                with contextlib.suppress(ModelFileError):
                    if head := self._head_in_file(repo, file):
                        return head
        return None

    def _head_in_file(self, repo: str, file: str) -> LocalModel | None:
        """Installs a file that is a head, or only the head of a file that is a whole model."""
        remote = hub.locate(repo, file, "main", self._report)
        header = hub.read_header(remote, self._report)
        if modelfile.ModelInfo.of([header], 0).unfit:
            names = references.names_for(repo, file)
            name = names[0] if catalog.published_as(repo, file) else names[-1]
            return self._fetch_head(name, repo, file, "main", [header])
        if not model_arch.ModelArch.of([header]).kind:
            return None
        name = f"{repo}:mtp".lower()
        return self._install_head(
            file,
            [header],
            lambda: (
                installer.intact(name, self._report)
                or installer.install_head_of(name, remote, header, self._report)
            ),
        )

    def _fetch_head(
        self, name: str, repo: str, file: str, revision: str, headers: list[Header] | None = None
    ) -> LocalModel | None:
        headers = headers or select_file.headers(repo, file, revision, self._report)
        if modelfile.ModelInfo.of(headers, 0).unfit != modelfile.HEAD:
            return None
        name = select_file.free_name(HubReference(repo, None, revision or "main", file), [name])
        return self._install_head(
            file,
            headers,
            lambda: installer.install_published(name, repo, file, self._report, revision),
        )

    def _install_head(
        self, file: str, headers: list[Header], fetch: Callable[[], LocalModel]
    ) -> LocalModel | None:
        """Fetches a head if its header fits the target, and keeps it if its whole file does."""
        target = self._target
        ours, theirs = model_arch.describe(target.path), model_arch.ModelArch.of(headers)
        if reason := heads.incompatibility(ours, theirs):
            self._note(f"The head {file} does not fit {target.name}: {reason}.")
            return None
        head = self._install_as_draft("head", fetch)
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
