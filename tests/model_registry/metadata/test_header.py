import contextlib
import ctypes
import struct

import gguf
import llama_cpp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.backend.ffi import native
from localspec_registry.errors import ModelFileError
from localspec_registry.metadata import header
from localspec_registry.metadata.modelfile import ModelInfo
from tests.support import tiny


def parse(data, size=None):
    fetched = []

    def fetch(start, count):
        fetched.append(count)
        return data[start : start + count].ljust(count, b"\0")

    try:
        return header.parse_header(fetch, size or len(data), "the file")
    finally:
        assert sum(fetched) <= 2 * header.MAX_HEADER_BYTES


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "m.gguf"
    return tiny.random_model(path, width=16, layers=1).read_bytes()


def test_the_header_reader_agrees_with_the_gguf_package(tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", "qwen35")
    ours, theirs = header.read_header(path), gguf.GGUFReader(path)
    for key, field in theirs.fields.items():
        if len(field.types) == 1 and not key.startswith("GGUF."):
            assert ours.metadata[key] == field.contents()
    assert [t.decode() for t in ours.metadata[header.TOKENS]] == theirs.fields[
        header.TOKENS
    ].contents()
    assert [(t.name, t.shape, t.size) for t in ours.tensors] == [
        (t.name, tuple(t.shape.tolist()), t.n_bytes) for t in theirs.tensors
    ]


def test_every_type_that_llama_cpp_loads_has_its_true_size():
    values = native.ggml("ggml_blck_size", ctypes.c_int64, ctypes.c_int)
    size = native.ggml("ggml_type_size", ctypes.c_size_t, ctypes.c_int)
    # The default that stands for no type is the number of types.
    kinds = range(llama_cpp.llama_model_quantize_default_params().output_tensor_type)
    assert {kind: (values(kind), size(kind)) for kind in kinds if values(kind)} == header.BLOCKS


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 6000), st.binary(min_size=1, max_size=8)), max_size=4))
def test_a_damaged_header_is_read_or_refused_with_our_error(whole, changes):
    data = bytearray(whole)
    for at, junk in changes:
        data[at : at + len(junk)] = junk
    with contextlib.suppress(ModelFileError):
        assert ModelInfo.of([parse(bytes(data))], len(data)).size == len(data)


@given(st.floats(0, 0.999))
def test_any_truncation_is_noticed(whole, share):
    with pytest.raises(ModelFileError, match=r"cut short|empty|not a GGUF"):
        parse(whole[: int(share**3 * len(whole))])


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("<IQ", 8, 1 << 60),
        struct.pack("<IIQ", 9, 8, 1 << 40),
        struct.pack("<IIQ", 9, 10, 1 << 25),
        struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
        struct.pack("<I", 77),
    ],
    ids=["long string", "many strings", "many numbers", "deep nesting", "unknown type"],
)
def test_impossible_values_in_a_huge_file_are_refused(value):
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    with pytest.raises(ModelFileError, match="damaged"):
        parse(start + value, size=1 << 40)
