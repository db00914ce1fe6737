"""Installs one model: by downloading a GGUF file, or by building one from safetensors."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from localspec_registry import convert, folders, hub, library, private, storage
from localspec_registry.convert import Quantiser, heads
from localspec_registry.convert.checkpoint import read_json
from localspec_registry.convert.heads.base import require_readable
from localspec_registry.convert.heads.mtp import QwenMTPConverter
from localspec_registry.errors import (
    ConversionError,
    DownloadError,
    NotOnHubError,
    StorageError,
    UnavailableError,
)
from localspec_registry.hub import RemoteFile
from localspec_registry.hub.download import digest, download, require_space
from localspec_registry.hub.partial_download import download_tensors
from localspec_registry.library import LocalModel, catalog, discovery, index, projectors
from localspec_registry.library.references import safe_name
from localspec_registry.metadata import gguf_copy, modelfile
from localspec_registry.metadata.distilled import DistillRecord
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.progress import Progress, Report, ignore


def install_entry(
    entry: catalog.Entry, report: Report, quantise: Quantiser, build: bool = False
) -> LocalModel:
    if build and not entry.source:
        raise ConversionError(f"{entry.name} cannot be built here. Pull it without --convert.")
    if not build:
        for name in [entry.name, *library.copies_of(entry, library.scan())]:
            if installed := intact(name, report):
                report(Progress("note", f"{name} is already installed."))
                return installed
        published = [each for each in (entry, *entry.fallbacks) if each.repo and each.file]
        for each in published:
            try:
                return install_published(entry.name, each.repo, each.file, report, each.revision)
            except UnavailableError as error:
                missing = isinstance(error, NotOnHubError)
                if each is not published[-1]:
                    cause = not_on_hub(each) if missing else error
                    report(Progress("note", f"{cause} Trying another copy."))
                elif not entry.source:
                    if missing:
                        raise NotOnHubError(f"{not_on_hub(each)} {_way_out(each)}") from error
                    raise
        if published:
            report(Progress("note", f"No published GGUF file of {entry.name} is to be had."))
    return install_built(entry.name, entry.source, "main", entry.quant, report, quantise)


def not_on_hub(entry: catalog.Entry) -> str:
    return f"The hub does not show {entry.file} in {entry.repo}, where the catalog expects it."


def _way_out(entry: catalog.Entry) -> str:
    search = f"https://huggingface.co/models?search={quote(entry.repo.partition('/')[2])}"
    doubt = "That entry has not been checked, and may be out of date."
    if entry.is_head:
        return f"{doubt} Pull the link of another copy from {search}"
    command = f"localspec pull {entry.repo}:{entry.quant}"
    return f"{doubt} Try `{command}`, or pull the link of another copy from {search}"


def intact(name: str, report: Report) -> LocalModel | None:
    """The installed model, unless its files no longer match their hashes. It works offline."""
    model, record = library.scan().find(name), index.read().get(name)
    if not (model and record and model.owned):
        return model
    whole = all(_matches(model.path.with_name(file), record, report) for file in record.hashes)
    if not whole or (model.changed and model.path.name not in record.hashes):
        report(Progress("note", f"{name} has changed since it was installed."))
        return None
    if model.changed:
        index.change(name, stamp=modelfile.stamp(model.path))
    return dataclasses.replace(model, changed=False)


def install_published(
    name: str, repo: str, file: str, report: Report, revision: str = ""
) -> LocalModel:
    """Downloads a GGUF file from a repo, fetching only the parts that are missing or damaged."""
    with _installing(name, report) as folder:
        remote = locate_parts(repo, file, revision, report)
        entry, old = catalog.published_as(repo, file), index.read().get(name)
        if entry and entry.sha256 and revision == entry.revision:
            remote[0] = _as_pinned(remote[0], entry)
        paths = download(remote, folder, report, gguf=True)
        pinned = "" if entry and revision == entry.revision else revision or "main"
        hashes, superseded = _hashes(remote, paths), set(old.own_files if old else ()) - set(paths)
        if old and old.location == paths[0]:
            # Its projector stays, if that is not what was damaged.
            superseded = {path for path in superseded if not _matches(path, old, report)}
            gone = {path.name for path in superseded}
            hashes = {n: known for n, known in old.hashes.items() if n not in gone} | hashes
        index.add(name, paths[0], "downloaded", repo, file=file, revision=pinned, hashes=hashes)
        for path in superseded:
            storage.delete(path)
    return library.resolve(name)


def install_projector(model: LocalModel, file: str, revision: str, report: Report) -> None:
    """Downloads a projector into the model's own folder."""
    with _installing(model.name, report):
        remote = locate_parts(model.repo, file, revision, report)
        paths = download(remote, model.path.parent, report, gguf=True)
        index.change(model.name, hashes=index.read()[model.name].hashes | _hashes(remote, paths))


def install_head_of(name: str, file: RemoteFile, header: Header, report: Report) -> LocalModel:
    """Downloads only the built-in head of a model, with the tensors outside the model's layers."""
    layers = ModelArch.of([header]).layers
    skipped = tuple(f"blk.{layer}." for layer in range(layers))
    tensors = [tensor for tensor in header.tensors if not tensor.name.startswith(skipped)]
    with _installing(name, report) as folder:
        path = folder / safe_name(f"mtp-{file.name.rpartition('/')[2]}")
        report(Progress("note", f"Taking only the head from {file.name} in {file.repo}."))
        download_tensors(file, header, tensors, path, report)
        hashes = {path.name: digest(path, path.name, report)}
        index.add(name, path, "built", file.repo, hashes=hashes)
        for superseded in set(folder.iterdir()) - {path}:
            storage.delete(superseded)
    return library.resolve(name)


def install_distilled(head: Path, record: DistillRecord, name: str | None, report: Report) -> str:
    """Copies a head into the library with its record, in the place of the head `name`, if any."""
    if not name:
        taken = {*index.read(), *(model.name for model in library.scan().everything)}
        name = library.unused_name([f"{record.target.lower()}-distilled"], taken)
    with _installing(name, report) as folder:
        # It may have learned from the user's text.
        private.mkdir(folder)
        # Windows cannot replace a file that a server has loaded, so each run has its own name.
        path = folder / f"eagle3-{record.weights}-{round(60 * record.minutes)}.gguf"
        keys = gguf_copy.stored_keys(head) | record.stored_key()
        gguf_copy.write(scratch := path.with_suffix(".part"), keys, head, name, ignore)
        storage.replace(scratch, path)
        index.add(name, path, "built", hashes={path.name: digest(path, path.name, ignore)})
        for superseded in set(folder.iterdir()) - {path}:
            with contextlib.suppress(OSError):
                storage.delete(superseded)
    return name


def _as_pinned(file: RemoteFile, entry: catalog.Entry) -> RemoteFile:
    """The file with the catalog's hash, which its download must match whatever the hub says."""
    if file.etag != entry.sha256 and (len(file.etag) == 64 or file.size != entry.size):
        # This is no `UnavailableError`, after which another file would be taken unasked.
        raise DownloadError(
            f"{file.name} in {file.repo} is not the file that the catalog has for {entry.name}: "
            "its publisher or a mirror has replaced it. If you trust the new one, run: "
            f"localspec pull https://huggingface.co/{file.repo}/blob/main/{quote(file.name)}"
        )
    return dataclasses.replace(file, etag=entry.sha256)


def _matches(path: Path, record: index.LibraryEntry, report: Report) -> bool:
    known = record.hashes.get(path.name, "")
    return path.is_file() and digest(path, path.name, report, known) == known


def _hashes(remote: list[RemoteFile], paths: list[Path]) -> dict[str, str]:
    return {path.name: file.etag for file, path in zip(remote, paths, strict=True) if file.hashed}


def locate_parts(repo: str, file: str, revision: str, report: Report) -> list[RemoteFile]:
    """A file's parts at one commit. Where the catalog's commit is gone, `main` may have them."""
    names = modelfile.part_names(file)
    entry = catalog.published_as(repo, file)
    try:
        first = hub.locate(repo, names[0], revision or "main", report)
    except UnavailableError:
        if not (entry and revision and revision == entry.revision):
            raise
        first = hub.locate(repo, names[0], "main", report)
    return [first, *(hub.locate(repo, name, first.commit, report) for name in names[1:])]


def install_built(
    name: str, repo: str, revision: str, quant: str, report: Report, quantise: Quantiser
) -> LocalModel:
    """Builds from a repo's safetensors, or from the catalog model's F16 file if we built that."""
    convert.require_quant(quant)
    with _installing(name, report) as folder:
        if (model := intact(name, report)) and model.origin == "built":
            report(Progress("note", f"{name} is already installed."))
            return model
        report(Progress("note", f"Building {name} from the safetensors of {repo}."))
        listed = catalog.find(name)
        base = intact(f"{listed[0].model}-f16", report) if listed else None
        if base and base.origin == "built" and not projectors.find(base):
            source = base.path
        else:
            source = _fetch_safetensors(repo, revision, folder / "source", quant, report)
        _build(name, source, quant, repo, report, quantise)
    return library.resolve(name)


def install_folder(
    source: Path,
    quant: str,
    report: Report,
    quantise: Quantiser,
    target: LocalModel | None = None,
    given_name: str | None = None,
) -> LocalModel:
    """Builds from a folder of safetensors on this machine. A head is built for `target`."""
    convert.require_quant(quant)
    wanted = f"{source.resolve().name}:{quant}".lower()
    converter = heads.converter_for(read_json(source / "config.json"))
    if target and not converter:
        raise ConversionError(f"{source} holds no draft head. Import it without --target.")
    if isinstance(converter, QwenMTPConverter):
        report(Progress("note", f"Of {source.name}, only the MTP head is converted."))
        wanted = f"mtp-{wanted}"
    # The lock on the name that is wanted covers the choice of a numbered one.
    with _installing(given_name or wanted, report):
        name = library.unused_name([given_name or wanted], index.read())
        if given_name and name != given_name:
            raise library.name_taken(given_name)
        _build(name, source, quant, "", report, quantise, target)
    return library.resolve(name)


def model_folder(name: str) -> Path:
    """The model's own folder. A hash keeps apart names that `safe_name` would make equal."""
    plain = name.replace("/", "--").replace(":", "--")
    if safe_name(plain) != plain:
        plain += f"-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
    return folders.models() / safe_name(plain)


def _build(
    name: str,
    source: Path,
    quant: str,
    repo: str,
    report: Report,
    quantise: Quantiser,
    target: LocalModel | None = None,
) -> None:
    folder = model_folder(name)
    path = folder / f"{folder.name}.gguf"
    title = repo.rpartition("/")[2] or source.name
    if converter := source.is_dir() and heads.converter_for(read_json(source / "config.json")):
        target = target or heads.find_target(converter, library.scan())
        # The file is copied once, to add the tokenizer.
        require_space(folder, 2 * converter.size(source))
        written = convert.build_head(source, path, quant, title, report, quantise, target)
    else:
        weights = [source] if source.is_file() else source.glob("*.safetensors")
        require_space(folder, _room_to_build(sum(file.stat().st_size for file in weights), quant))
        written = convert.build(source, path, quant, title, report, quantise)
    hashes = {file.name: digest(file, file.name, report) for file in written}
    index.add(name, path, "built", repo, hashes=hashes)
    shutil.rmtree(folder / "source", ignore_errors=True)
    for superseded in set(folder.iterdir()) - set(written):
        storage.delete(superseded)


def _room_to_build(weights: int, quant: str) -> int:
    return weights if quant == "f16" else int(1.55 * weights)


def _fetch_safetensors(repo: str, revision: str, folder: Path, quant: str, report: Report) -> Path:
    config = hub.locate(repo, "config.json", revision, report)
    [config_file] = download([config], folder, report)
    converter = heads.converter_for(read_json(config_file))
    # A whole model is not worth downloading for its MTP layer.
    if converter and not isinstance(converter, QwenMTPConverter):
        heads.find_target(converter, library.scan())
    else:
        convert.require_known(config_file)
    listed = hub.list_files(repo, config.commit, report)
    if converter:
        require_readable(repo, list(listed))
    names = [
        name
        for name in listed
        if name in convert.DESCRIPTIONS or re.fullmatch(r"model[\w.-]*\.safetensors", name)
    ]
    cached = discovery.hub_cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots"
    cached /= safe_name(config.commit)
    if all((cached / name).exists() for name in names):
        return cached
    files = [hub.locate(repo, name, config.commit, report) for name in names]
    room = _room_to_build(sum(file.size for file in files), quant)
    download([file for file in files if "/" not in file.name], folder, report, room)
    for file in files:
        if "/" in file.name:
            download([file], (folder / file.name).parent, report)
    return folder


@contextlib.contextmanager
def _installing(name: str, report: Report) -> Iterator[Path]:
    """Locks the model's folder against another pull of it, and explains any `OSError` inside."""
    folder = model_folder(name)
    try:
        locks = folders.models() / ".locks"
        locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(locks / folder.name)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                report(Progress("note", f"Waiting for another pull of {name}."))
        try:
            yield folder
        finally:
            lock.release()
    except OSError as error:
        advice = "Check the disk's free space and permissions"
        if storage.in_use(error):
            advice = "If it is loaded, close it first"
        raise StorageError(
            f"Cannot store {name} in {folder}: {error.strerror or error}. {advice}, then try again."
        ) from error
