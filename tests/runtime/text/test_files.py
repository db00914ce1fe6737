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
    told = []
    data = TEXT.replace("\n", line_end).encode(encoding)
    assert read_stream(io.BytesIO(data), "f", told.append) == TEXT
    assert bool(told) != encoding.startswith("utf-8")


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Привет, как дела?", "cp1251", "Windows-1251"),
        ("Zażółć gęślą jaźń, proszę", "cp1250", "Windows-1250"),
        ("Café au lait", "cp1252", "Windows-1252"),
        ("日本語のテキストです。これはテストです。", "cp932", "CP932"),
        ("Hi", "utf-16-le", "UTF-16-LE"),
    ],
)
def test_a_guessed_encoding_is_named(text, encoding, named):
    told = []
    assert read_stream(io.BytesIO(text.encode(encoding)), "f", told.append) == text
    assert told == [f"f was read as {named}. If that is wrong, save it as UTF-8."]


def test_damaged_utf8_is_not_garbled_in_silence():
    told = []
    read_stream(io.BytesIO("El niño soñaba con la montaña.\n".encode() + b"\xff"), "f", told.append)
    assert "was read as" in told[0]


def test_valid_utf8_is_never_second_guessed():
    odd = "#$%^&*(){}[]é→←█▓▒░ÃÂ\ufffd"
    assert read_stream(io.BytesIO(odd.encode()), "f", pytest.fail) == odd


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(100), bytes(range(256)), b"\0\1\2\3"]
)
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
