"""Reads the files, folders and images that are sent with a message."""

import base64
import os
import re
from pathlib import Path

from localspec import OptionError
from localspec.api import internal
from localspec_registry.progress import size_text
from localspec_tui.chat.message import Attachment
from localspec_tui.figures import count

_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
_PATH = r""""[^"\n]+"|'[^'\n]+'|(?:\\ |\S)+"""
_MENTION = re.compile(rf"(?<!\S)@({_PATH})")
_AFTER_A_PATH = re.compile(r"(?:['\u2019]s)?[.,;:!?)]{0,9}$")


def path_of(typed: str) -> Path:
    """The path that was typed. Terminals quote a dropped file's path, or escape its spaces."""
    return Path(os.path.expanduser(typed.strip("'\"").replace("\\ ", " ")))


def is_path(typed: str) -> bool:
    typed = typed.removeprefix(internal.documents.VIEW_SOURCE)
    return bool(typed) and os.path.exists(path_of(typed))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES


def as_mentions(pasted: str) -> str | None:
    """The paths of files that were dropped on the terminal, each after an @; else None."""
    line = pasted.strip()
    # Some terminals neither quote a path nor escape its spaces.
    for words in (re.findall(_PATH, line), [f'"{line}"']) if line else ():
        mentions = " ".join(f"@{word}" for word in words)
        files = (path.is_absolute() and os.path.isfile(path) for path in map(path_of, words))
        if all(files) and _MENTION.findall(mentions) == words:
            return f"{mentions} "
    return None


def mentioned(text: str) -> list[Path]:
    """The paths that exist and are named after an @. Punctuation may follow one."""
    spellings = (
        # On Windows a folder's name may end in a backslash, which then seems to escape a space.
        (typed, _AFTER_A_PATH.sub("", typed), typed.partition("\\ ")[0] if os.name == "nt" else "")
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
    if is_image(path):
        return _image(path)
    return Attachment.of_file(internal.documents.read_file(path))


def _folder(path: Path) -> Attachment:
    folder = internal.folders.read_folder(path)
    summary = count(len(folder.documents), "file")
    if folder.unread:
        summary += f", without {folder.unread} that cannot be read"
    return Attachment.of(folder.name, summary, folder.documents, folder.notices)


def _image(path: Path) -> Attachment:
    data = internal.images.read(path)
    kind = path.suffix.lower()[1:].replace("jpg", "jpeg")
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    name = internal.documents.valid_name(path.name)
    return Attachment(name, f"image, {size_text(len(data))}", image=url)
