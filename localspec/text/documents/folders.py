"""Reads the files of a folder, and names those that it leaves out."""

import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import OptionError
from localspec.text.documents import reader
from localspec.text.documents.document import Document
from localspec.text.files import MAX_BYTES

MAX_FILES = 200
_MOST_NAMED, _MOST_REASONS = 12, 5


@dataclass(frozen=True)
class Folder:
    """A folder's documents, each named by its path from the folder's own name on.

    `unread` counts the files that could not be read. `notices` name all that was left out.
    """

    name: str
    documents: list[Document]
    unread: int
    notices: list[str]


def read_folder(folder: Path) -> Folder:
    """HTML stays as it is here, since in a folder it is more often a program's source."""
    top = reader.valid_name(folder.resolve().name)

    def name_of(path: Path) -> str:
        return reader.valid_name("/".join([top, *path.relative_to(folder).parts]))

    skipped: list[Path] = []
    paths = []
    for path in walk(folder, skipped.append):
        if os.path.isfile(path):
            paths.append(path)
            _require_within(folder, len(paths), 0)
        elif not os.path.isdir(path):
            skipped.append(path)
    documents, unread, characters = [], {}, 0
    with reader.one_process():
        for path in sorted(paths):
            try:
                documents.append(reader.read_file(path, name_of(path), web_pages=False))
            except OptionError as error:
                unread[name_of(path)] = str(error).replace(str(path), name_of(path))
            else:
                characters += len(documents[-1].text)
                _require_within(folder, len(paths), characters)
    if not documents:
        why = f" {next(iter(unread.values()))}" if unread else " Use another folder, or one file."
        raise OptionError(
            f"{folder} holds no file that can be read, apart from hidden and ignored ones.{why}"
        )
    notices = [notice for document in documents for notice in document.notices]
    notices += [f"Left out: {reason}" for reason in list(unread.values())[:_MOST_REASONS]]
    if others := list(unread)[_MOST_REASONS:]:
        notices.append(f"Also left out, as they cannot be read: {', '.join(others)}.")
    if names := [name_of(path) + "/" * os.path.isdir(path) for path in skipped[:_MOST_NAMED]]:
        more = f" and {len(skipped) - len(names):,} more" if len(skipped) > len(names) else ""
        notices.append(f"Left out as hidden, linked or ignored by Git: {', '.join(names)}{more}.")
    return Folder(f"{top}/", documents, len(unread), notices)


def walk(folder: Path, on_skip: Callable[[Path], object] = lambda path: None) -> Iterator[Path]:
    """A folder's entries, the nearest first, without links and hidden or ignored names."""
    from localspec.text.documents.gitignore import IgnoreRules

    top = Path(os.path.realpath(folder))
    waiting = deque([(top, IgnoreRules.of(top))])
    while waiting:
        here, rules = waiting.popleft()
        try:
            for path in sorted(here.iterdir()):
                is_folder = path.is_dir()
                if _is_hidden_or_link(path) or rules.ignores(path, is_folder):
                    on_skip(folder / path.relative_to(top))
                    continue
                yield folder / path.relative_to(top)
                if is_folder:
                    waiting.append((path, rules.inside(path)))
        except OSError:
            on_skip(folder / here.relative_to(top))


def _is_hidden_or_link(path: Path) -> bool:
    if sys.platform == "win32":
        facts = path.lstat()
        is_junction = facts.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
        if is_junction or facts.st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
            return True
    return path.name.startswith(".") or path.is_symlink()


def _require_within(folder: Path, count: int, characters: int) -> None:
    if count > MAX_FILES or characters > MAX_BYTES:
        limit = f"{MAX_FILES} files or {MAX_BYTES // 10**6} MB of text"
        raise OptionError(f"{folder} holds more than {limit}. Attach a part of it.")
