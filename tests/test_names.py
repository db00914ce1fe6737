"""A class's name is enough to find it: no two classes of one source root share a name."""

import ast
import collections

import pytest

from scripts.source import ROOT


def shared_names(root):
    places = collections.defaultdict(list)
    for path in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path.relative_to(root).as_posix())
    assert places, f"{root} has no classes."
    return {name: paths for name, paths in places.items() if len(paths) > 1}


@pytest.mark.parametrize(
    "root", ["localspec", "model_registry/localspec_registry", "tui/localspec_tui"]
)
def test_no_two_classes_share_a_name(root):
    assert shared_names(ROOT / root) == {}


def test_private_and_nested_classes_count(tmp_path):
    (tmp_path / "a.py").write_text("class Plan: ...\nclass Other: ...", "utf-8")
    (tmp_path / "b.py").write_text("def f():\n    class _Plan: ...", "utf-8")
    assert shared_names(tmp_path) == {"Plan": ["a.py", "b.py"]}
