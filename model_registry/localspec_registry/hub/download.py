"""Downloads files so that they resume, are verified, and get their name only when whole.

`hf_hub_download` cannot replace this: in 2.8 it deletes its partial file when a call fails.
"""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import httpx2

from localspec_registry import hub, storage
from localspec_registry.errors import DownloadError, ModelFileError
from localspec_registry.hub import RemoteFile
from localspec_registry.library.references import safe_name
from localspec_registry.metadata.header import read_header
from localspec_registry.progress import Progress, Report, size_text

_SPARE_BYTES = 50_000_000


def require_space(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if size + _SPARE_BYTES > free:
        raise DownloadError(
            f"This needs {size_text(size + _SPARE_BYTES)} of disk space, and {folder} has "
            f"{size_text(free)} free. Make room, or set LOCALSPEC_HOME to a folder on another disk."
        )


def download(
    files: list[RemoteFile], folder: Path, report: Report, extra: int = 0, gguf: bool = False
) -> list[Path]:
    """Fetches files into a folder, if the disk has room for them and for `extra` bytes.

    Nothing there is replaced until all have arrived, and with `gguf` have proved to be GGUF files.
    """
    paths = {file: folder / safe_name(file.name.rpartition("/")[2]) for file in files}
    missing = [file for file in files if not _is_intact(paths[file], file, report)]
    needed = sum(file.size - _size(partial_path(file, paths[file])) for file in missing)
    require_space(folder, needed + extra)
    fetched = {file: _download(file, paths[file], report) for file in missing}
    try:
        if gguf:
            for file, path in (paths | fetched).items():
                read_header(path, f"{file.repo}/{file.name}")
    except ModelFileError:
        for partial in fetched.values():
            storage.delete(partial)
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise
    for file, partial in fetched.items():
        storage.replace(partial, paths[file])
    return list(paths.values())


def _download(file: RemoteFile, path: Path, report: Report) -> Path:
    """Fetches and verifies the file, and returns its path under a temporary name."""
    partial = partial_path(file, path)
    for stale in path.parent.glob(f"{path.name}.*.part"):
        if stale != partial:
            storage.delete(stale)
    for _ in range(2):
        hub.retrying(
            file.repo, lambda: _fetch_rest(file, partial, report), report, lambda: _size(partial)
        )
        if _is_intact(partial, file, report):
            return partial
        storage.delete(partial)
        report(Progress("note", f"{path.name} arrived damaged and was discarded."))
    raise DownloadError(
        f"{file.name} failed its SHA-256 check twice. Check any proxy or mirror, and pull again."
    )


def _fetch_rest(file: RemoteFile, partial: Path, report: Report) -> None:
    with partial.open("ab") as output:
        done = output.tell()
        if done >= file.size:
            return
        with hub.stream(file, done) as response:
            if response.status_code != 206:
                done = output.truncate(0)
            for chunk in response.iter_bytes():
                done += output.write(chunk)
                output.flush()
                if done > file.size:
                    return
                report(Progress("download", file.name, done, file.size))
        os.fsync(output.fileno())
    if done < file.size:
        raise httpx2.ReadError("the file ended early")


def _is_intact(path: Path, file: RemoteFile, report: Report) -> bool:
    if not path.exists() or _size(path) != file.size:
        return False
    if not file.hashed:
        report(Progress("note", f"The hub gave no hash for {file.name}; only its size is checked."))
        return True
    return digest(path, file.name, report, file.etag) == file.etag


def digest(path: Path, label: str, report: Report, like: str = "") -> str:
    """A file's SHA-256, or its Git blob hash if `like` is one."""
    size = _size(path)
    hashed = hashlib.sha1(b"blob %d\0" % size) if len(like) == 40 else hashlib.sha256()
    with path.open("rb") as data:
        while chunk := data.read(1 << 24):
            hashed.update(chunk)
            report(Progress("verify", label, data.tell(), size))
    return hashed.hexdigest()


def partial_path(file: RemoteFile, path: Path) -> Path:
    """Named by content, so that a file that the publisher replaced is never resumed."""
    return path.with_name(f"{path.name}.{safe_name(file.etag)[:16]}.part")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
