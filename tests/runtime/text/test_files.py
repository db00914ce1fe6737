import io

import pytest

from localspec import OptionError
from localspec.text.files import MAX_BYTES, fenced, read_stream

TEXT = "Café “quoted”\nsecond line\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_files_read_as_the_clean_one(encoding, line_end):
    assert read_stream(io.BytesIO(TEXT.replace("\n", line_end).encode(encoding)), "f") == TEXT


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(100), bytes(range(256))])
def test_binary_files_are_refused(data):
    with pytest.raises(OptionError, match="binary"):
        read_stream(io.BytesIO(data), "f")


def test_a_huge_input_is_refused_unread():
    stream = io.BytesIO(b"x" * 2 * MAX_BYTES)
    with pytest.raises(OptionError, match="4 MB"):
        read_stream(stream, "f")
    assert stream.tell() == MAX_BYTES + 1


def test_a_file_cannot_close_its_own_fence():
    assert fenced("a.md", "```\nx\n```\n") == "a.md:\n````\n```\nx\n```\n````"
