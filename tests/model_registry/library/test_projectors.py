"""A projector beside a file is used only by the model that it belongs to."""

import pytest

from localspec.backend.model.quantise import quantise
from localspec_registry import library
from localspec_registry.install.import_files import import_path
from localspec_registry.library import projectors
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.repos import projector


@pytest.mark.parametrize(
    ("beside", "found"),
    [
        ({"mmproj-F32": 64, "mmproj-model-f16": 64, "fox-4b-Q8_0": 64}, "mmproj-model-f16"),
        ({"mmproj-F16": 96}, None),
        ({"mmproj-F16": 64, "owl-Q8_0": 64}, None),
        ({"mmproj-F16": 64, "owl-Q8_0": 96}, "mmproj-F16"),
        ({"mmproj-owl-4b-f16": 64}, None),
        ({"mmproj-owl-f16": 64, "Fox-4B.mmproj-Q8_0": 64, "owl-Q8_0": 64}, "Fox-4B.mmproj-Q8_0"),
    ],
)
def test_a_projector_beside_a_file_is_taken_only_if_it_is_for_that(tmp_path, beside, found):
    model = tiny.random_model(tmp_path / "fox-4b-Q4_K_M.gguf")
    for name, width in beside.items():
        write = projector if "mmproj" in name else tiny.random_model
        write(tmp_path / f"{name}.gguf", width=width)
    expected = found and tmp_path / f"{found}.gguf"
    assert projectors.find(library.resolve(model)) == expected
    import_path(tmp_path, "q8_0", ignore, quantise)
    assert projectors.find(library.resolve("fox-4b-q4_k_m")) == expected


def test_a_projector_is_found_above_a_repos_folders(tmp_path):
    repo = tmp_path / "user/.lmstudio/models/a/b"
    path = projector(repo / "mmproj-F16.gguf")
    (repo / "Q8_0").mkdir()
    tiny.random_model(repo / "Q8_0/fox-Q8_0.gguf")
    assert projectors.find(library.resolve("a/b:q8_0")) == path
