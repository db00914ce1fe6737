"""Reads the files, folders and images that are sent with a message."""

import base64
import contextlib
import itertools
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from localspec import OptionError
from localspec.api.internal import files, images
from localspec_registry.progress import size_text
from localspec_tui.chat.message import Attachment
from localspec_tui.figures import count

MAX_FILES = 200
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
_MENTION = re.compile(r"""(?<!\S)@("[^"\n]+"|'[^'\n]+'|(?:\\ |\S)+)""")


def path_of(typed: str) -> Path:
    """The path that was typed. Terminals quote a dropped file's path, or escape its spaces."""
    return Path(os.path.expanduser(typed.strip("'\"").replace("\\ ", " ")))


def is_path(typed: str) -> bool:
    return bool(typed) and os.path.exists(path_of(typed))


def mentioned(text: str) -> list[Path]:
    """The paths that exist and are named after an @. Punctuation may follow one."""
    spellings = (
        # On Windows a folder's name may end in a backslash, which then seems to escape a space.
        (typed, typed.rstrip(".,;:!?)"), typed.partition("\\ ")[0] if os.name == "nt" else "")
        for typed in _MENTION.findall(text)
        # Signs alone, as in @"" or "an @.", are text more often than they are a folder.
        if typed in ("./", f".{os.sep}") or re.search(r"\w", typed)
    )
    found = (next(map(path_of, filter(is_path, each)), None) for each in spellings)
    return list(dict.fromkeys(filter(None, found)))


def attach(path: Path) -> Attachment:
    if os.path.isdir(path):
        return _folder(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OptionError(f"{path} is not a file or a folder. Save its text in a file first.")
    if path.suffix.lower() in _IMAGES:
        return _image(path)
    notices: list[str] = []
    name, text = _name(path), files.read_text(path, notices.append)
    return Attachment(name, count(len(text.splitlines()), "line"), {name: text}, notices=notices)


def walk(folder: Path) -> Iterator[Path]:
    """A folder's entries, the nearest first, without links and hidden or ignored names."""
    from localspec_tui.chat.gitignore import IgnoreRules

    top = Path(os.path.realpath(folder))
    waiting = deque([(top, IgnoreRules.of(top))])
    while waiting:
        here, rules = waiting.popleft()
        with contextlib.suppress(OSError):
            for path in sorted(here.iterdir()):
                is_folder = path.is_dir()
                if not (_is_hidden_or_link(path) or rules.ignores(path, is_folder)):
                    yield folder / path.relative_to(top)
                    if is_folder:
                        waiting.append((path, rules.inside(path)))


def _is_hidden_or_link(path: Path) -> bool:
    if sys.platform == "win32":
        facts = path.lstat()
        is_junction = facts.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
        if is_junction or facts.st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
            return True
    return path.name.startswith(".") or path.is_symlink()


def _folder(folder: Path) -> Attachment:
    name = _name(folder.resolve())
    found = list(itertools.islice(filter(os.path.isfile, walk(folder)), MAX_FILES + 1))
    texts, size, notices = {}, 0, list[str]()
    for path in sorted(found):
        if len(found) > MAX_FILES or size > files.MAX_BYTES:
            break
        with contextlib.suppress(OptionError):
            text = files.read_text(path, notices.append)
            texts["/".join([name, *map(_valid, path.relative_to(folder).parts)])] = text
            size += len(text)
    if len(found) > MAX_FILES or size > files.MAX_BYTES:
        limit = f"{MAX_FILES} files or {size_text(files.MAX_BYTES)}"
        raise OptionError(f"{folder} holds more than {limit}. Attach a part of it.")
    if not texts:
        raise OptionError(
            f"{folder} holds no text files, apart from hidden and ignored ones. "
            "Attach another folder, or one file."
        )
    summary = count(len(texts), "file")
    if left_out := len(found) - len(texts):
        summary += f", without {left_out} not read as text"
    return Attachment(f"{name}/", summary, texts, notices=notices)


def _image(path: Path) -> Attachment:
    data = images.read(path)
    kind = path.suffix.lower()[1:].replace("jpg", "jpeg")
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return Attachment(_name(path), f"image, {size_text(len(data))}", image=url)


def _name(path: Path) -> str:
    return _valid(path.name)


def _valid(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
