"""Git's ignore rules, for attaching a folder."""

import codecs
import contextlib
import io
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from dulwich.config import ConfigFile, StackedConfig
from dulwich.ignore import IgnoreFilter, default_user_ignore_filter_path, read_ignore_patterns

from localspec.errors import OptionError

# Its warning about a malformed pattern would be written over the screen.
logging.getLogger("dulwich").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class IgnoreRules:
    """The ignore files that apply in one folder, each with the folder that it is relative to.

    A later file wins over an earlier one. All paths are absolute, with links resolved.
    """

    filters: tuple[tuple[Path, IgnoreFilter], ...] = ()
    ignore_case: bool = False

    @classmethod
    def of(cls, folder: Path) -> "IgnoreRules":
        """Outside a repository, only the folder's own `.gitignore` applies."""
        folders = [folder, *folder.parents]
        top = next((at for at, each in enumerate(folders) if _is_repository(each)), 0)
        rules = cls()
        for each in folders[top::-1]:
            rules = rules.inside(each)
        return rules

    def inside(self, folder: Path) -> "IgnoreRules":
        """The rules of a subfolder. A nested repository has only its own."""
        rules = _repository_rules(folder) if _is_repository(folder) else self
        return rules.with_file(folder / ".gitignore", folder)

    def with_file(self, file: Path, folder: Path) -> "IgnoreRules":
        with contextlib.suppress(OSError):
            if file.is_file():
                lines = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))
                added = IgnoreFilter(read_ignore_patterns(lines), self.ignore_case)
                return replace(self, filters=(*self.filters, (folder, added)))
        return self

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """Whether the last pattern that matches this entry of the folder excludes it."""
        for folder, ignore_file in reversed(self.filters):
            name = os.fsencode(path.relative_to(folder).as_posix())
            for pattern in reversed(ignore_file.patterns):
                if pattern.matches(name, is_folder):
                    return pattern.is_exclude
        return False


def _is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _repository_rules(top: Path) -> IgnoreRules:
    """The user's global ignore file, and then the repository's `info/exclude`."""
    try:
        shared = _shared_git_folder(top)
        backends = StackedConfig.default_backends()
        if (shared / "config").is_file():
            backends.insert(0, ConfigFile.from_path(shared / "config"))
        config = StackedConfig(backends)
        users = top / os.path.expanduser(default_user_ignore_filter_path(config))
        rules = IgnoreRules(ignore_case=bool(config.get_boolean(b"core", b"ignorecase")))
    except (OSError, ValueError) as error:
        raise OptionError(
            f"Cannot tell what Git ignores in {top}: {error}. "
            "Correct Git's settings, or attach single files."
        ) from error
    return rules.with_file(users, top).with_file(shared / "info/exclude", top)


def _shared_git_folder(top: Path) -> Path:
    """In a submodule or a linked worktree, `.git` is a file that names the folder."""
    folder = top / ".git"
    if folder.is_file():
        folder = top / folder.read_text("utf-8").removeprefix("gitdir:").strip()
    if (folder / "commondir").is_file():
        folder /= (folder / "commondir").read_text("utf-8").strip()
    return folder
