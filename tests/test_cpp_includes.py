"""The folders of C++ include each other in one direction, as import-linter holds the Python."""

import re

from scripts.kernels import SOURCES

# The other folders that each may include. All may include `exported.h`, which is in none.
ALLOWED = {
    "cpu/compute": set(),
    "cpu/ops": {"cpu/compute"},
    "ggml_backend": {"cpu/compute", "cpu/ops"},
    "chat": set(),
    "step": set(),
    ".": set(),
}


def folder_of(path):
    """The formats count as a part of `cpu/compute`."""
    return path.resolve().parent.relative_to(SOURCES).as_posix().removesuffix("/formats")


def test_each_folder_includes_only_those_below_it():
    found = set()
    for path in [*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]:
        assert folder_of(path) in ALLOWED
        for name in re.findall(r'#include ["<](.+?)[">]', path.read_text("utf-8")):
            ours = [each for each in (path.parent / name, SOURCES / name) if each.is_file()]
            if ours and folder_of(ours[0]) not in (folder_of(path), "."):
                found.add((folder_of(path), folder_of(ours[0])))
    assert found == {(folder, other) for folder, others in ALLOWED.items() for other in others}
