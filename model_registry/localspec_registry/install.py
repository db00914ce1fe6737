"""Puts one model into the library: a published file, or one built from safetensors."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from localspec_registry import catalog, convert, discovery, folders, hub, index, library, modelfile
from localspec_registry.download import download, require_space, safe_name
from localspec_registry.errors import (
    ConversionError,
    ModelFileError,
    StorageError,
    UnavailableError,
)
from localspec_registry.hub import RemoteFile
from localspec_registry.library import LocalModel
from localspec_registry.progress import Progress, Report

_DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def install_entry(entry: catalog.Entry, report: Report, build: bool = False) -> LocalModel:
    if build and not entry.source:
        raise ConversionError(f"{entry.name} cannot be built here. Pull it without --convert.")
    if not build and entry.repo and entry.file:
        try:
            return install_published(entry.name, entry.repo, entry.file, report, entry.revision)
        except UnavailableError:
            if not entry.source:
                raise
    assert entry.source
    if not build:
        if installed := library.scan().get(entry.name):
            return installed
        report(Progress("note", f"No published GGUF file of {entry.name} is to be had."))
    unquantised = f"{entry.family}:{entry.scale}-f16"
    return install_built(entry.name, entry.source, "main", entry.quant, report, unquantised)


def install_published(
    name: str, repo: str, file: str, report: Report, revision: str | None = None
) -> LocalModel:
    with _installing(name, report) as folder:
        if installed := library.scan().get(name):
            report(Progress("note", f"{name} is already installed."))
            return installed
        remote = locate_parts(repo, file, revision, report)
        paths = download(remote, folder, report)
        try:
            modelfile.describe(paths[0])
        except ModelFileError:
            shutil.rmtree(folder)
            raise
        index.add(name, paths[0], "downloaded", repo)
    return library.resolve(name)


def locate_parts(repo: str, file: str, revision: str | None, report: Report) -> list[RemoteFile]:
    """A file's parts at one commit. A catalog pin that has gone stale falls back to `main`."""
    names = modelfile.part_names(file)
    entry = catalog.published_as(repo, file)
    try:
        first = hub.locate(repo, names[0], revision or "main", report)
    except UnavailableError:
        if not (entry and revision and revision == entry.revision):
            raise
        first = hub.locate(repo, names[0], "main", report)
    if entry and entry.sha256 not in (None, first.etag):
        report(Progress("note", f"The publisher has replaced {file}; taking the current one."))
    return [first, *(hub.locate(repo, name, first.commit, report) for name in names[1:])]


def install_built(
    name: str, repo: str, revision: str, quant: str, report: Report, unquantised: str = ""
) -> LocalModel:
    """Builds from a repo's safetensors, or from the model `unquantised` if we built that."""
    convert.require_quant(quant)
    with _installing(name, report) as folder:
        installed = library.scan()
        if (model := installed.get(name)) and model.origin == "built":
            report(Progress("note", f"{name} is already installed."))
            return model
        report(Progress("note", f"Building {name} from the safetensors of {repo}."))
        if (base := installed.get(unquantised)) and base.origin == "built":
            source = base.path
        else:
            source = _fetch_safetensors(repo, revision, folder / "source", quant, report)
        _build(name, source, quant, folder, repo, report)
    return library.resolve(name)


def install_folder(name: str, source: Path, quant: str, report: Report) -> LocalModel:
    """Builds from a folder of safetensors on this machine."""
    convert.require_quant(quant)
    with _installing(name, report) as folder:
        _build(name, source, quant, folder, "", report)
    return library.resolve(name)


def model_folder(name: str) -> Path:
    return folders.models() / safe_name(name.replace("/", "--").replace(":", "--"))


def _build(name: str, source: Path, quant: str, folder: Path, repo: str, report: Report) -> None:
    path = folder / f"{folder.name}.gguf"
    weights = [source] if source.is_file() else source.glob("*.safetensors")
    require_space(folder, _room_to_build(sum(file.stat().st_size for file in weights), quant))
    convert.build(source, path, quant, repo.rpartition("/")[2] or source.name, report)
    index.add(name, path, "built", repo)
    shutil.rmtree(folder / "source", ignore_errors=True)
    for superseded in set(folder.iterdir()) - {path}:
        superseded.unlink()


def _room_to_build(weights: int, quant: str) -> int:
    return weights if quant == "f16" else int(1.55 * weights)


def _fetch_safetensors(repo: str, revision: str, folder: Path, quant: str, report: Report) -> Path:
    config = hub.locate(repo, "config.json", revision, report)
    convert.require_llama(download([config], folder, report)[0])
    names = [
        name
        for name in hub.list_files(repo, config.commit, report)
        if name in _DESCRIPTIONS or (name.startswith("model") and name.endswith(".safetensors"))
    ]
    cached = discovery.hub_cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots"
    cached /= safe_name(config.commit)
    if all((cached / safe_name(name)).exists() for name in names):
        return cached
    files = [hub.locate(repo, name, config.commit, report) for name in names]
    download(files, folder, report, _room_to_build(sum(file.size for file in files), quant))
    return folder


@contextlib.contextmanager
def _installing(name: str, report: Report) -> Iterator[Path]:
    """The model's own folder, locked against another pull of it."""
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
        raise StorageError(
            f"Cannot store {name} in {folder}: {error.strerror or error}. "
            "Check the disk's free space and permissions, then try again."
        ) from error
