"""A folder is attached without what Git ignores. Git itself says what that is."""

import random
import subprocess
from pathlib import Path

import pytest

import localspec
from localspec.text.documents.folders import walk
from localspec_tui.chat import attachments, completion
from tests.support.systems import WINE

PATTERNS = [
    *("a", "b/", "/a", "*.py", "*", "*/", "a/*", "a/**", "**/b", "a/b", "a/**/c.py", "/*.py"),
    *("c.*", "[ab]", "[[:digit:]]*", "?.py", "A", "é", "c.py ", "# a", "", "a\\", "[", "/"),
]


def git(folder, *words):
    command = ["git", "-c", "user.name=n", "-c", "user.email=n@localhost", *map(str, words)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout.decode()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def found(folder):
    return {path.relative_to(folder).as_posix() for path in walk(folder) if path.is_file()}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    if WINE:
        pytest.skip("Wine has no Git")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    git(tmp_path, "init", "repo")
    return tmp_path / "repo"


def test_random_rules_leave_out_what_git_leaves_out(repo):
    folders = ("", "a/", "b/", "a/b/", "b/a/", "a/b/a/")
    write(repo / "src", {f + name: "" for f in folders for name in ("c.py", "1.txt", "é")})
    places = [".gitignore", ".git/info/exclude", Path.home() / ".config/git/ignore"]
    places += [f"src/{folder}.gitignore" for folder in folders[:4]]
    chance, outcomes = random.Random(1), set()
    for trial in range(120):
        if trial == 80:
            git(repo, "config", "core.ignoreCase", "true")
        for place in places:
            patterns = chance.sample(PATTERNS, chance.randrange(3))
            lines = [chance.choice(["", "", "!"]) + pattern for pattern in patterns] + ["!/src"]
            write(repo, {place: chance.choice(["", "\ufeff"]) + "\r\n".join(lines) + "\n"})
        listed = git(repo / "src", "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        kept = {name for name in listed if name and not name.endswith(".gitignore")}
        assert found(repo / "src") == kept, trial
        outcomes.add(frozenset(kept))
    assert len(outcomes) > 20


def test_a_subfolder_named_from_anywhere_keeps_the_roots_rules(repo, tmp_path, monkeypatch):
    write(repo, {".gitignore": "local_settings.py", "src/local_settings.py": "", "src/a.py": "a"})
    (tmp_path / "link").symlink_to(repo / "src")
    monkeypatch.chdir(repo / "src")
    for spelling in (".", "../src", tmp_path / "link"):
        assert attachments.attach(Path(spelling)).texts == {"src/a.py": "a"}


def test_a_worktree_has_its_repositorys_rules_and_the_configured_file(repo, tmp_path):
    git(repo, "commit", "--allow-empty", "-m", "First")
    git(repo, "worktree", "add", tmp_path / "other")
    write(repo, {".git/info/exclude": "excluded"})
    write(Path.home(), {".gitconfig": "[core]\n\texcludesfile = ~/mine\n", "mine": "global"})
    write(tmp_path / "other/src", dict.fromkeys(("excluded", "global", "kept"), ""))
    assert found(tmp_path / "other/src") == {"kept"}


def test_a_nested_repository_has_its_own_rules(repo):
    git(repo, "init", "inner")
    write(repo, {".gitignore": "a", "inner/.git/info/exclude": "b", "inner/a": "", "inner/b": ""})
    assert found(repo) == {"inner/a"}


def test_nothing_is_attached_while_gits_settings_cannot_be_read(repo):
    write(repo, {".git/config": "[core", "a.py": "a"})
    with pytest.raises(localspec.OptionError, match="what Git ignores"):
        attachments.attach(repo)
    assert [each.label for each in completion.completions(f"@{repo}/a", dict)] == [f"{repo}/a.py"]
