import io
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from localspec import OptionError
from localspec.text.files import MAX_BYTES, fenced, read_stream

TEXT = "Café “quoted”\nsecond line\n"


def read(data, notify=None):
    return read_stream(io.BytesIO(data), "f", notify)


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "<text/>")
    return data.getvalue()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_files_read_as_the_clean_one(encoding, line_end):
    told = []
    assert read(TEXT.replace("\n", line_end).encode(encoding), told.append) == TEXT
    assert bool(told) != encoding.startswith("utf-8")


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Привет, как дела?", "cp1251", "Windows-1251"),
        ("Zażółć gęślą jaźń, proszę", "cp1250", "Windows-1250"),
        ("El niño soñaba con la montaña.", "cp1252", "Windows-1252"),
        ("日本語のテキストです。これはテストです。", "cp932", "CP932"),
    ],
)
def test_a_guessed_encoding_is_named(text, encoding, named):
    told = []
    assert read(text.encode(encoding), told.append) == text
    assert told == [f"f was read as {named}. If that is wrong, save it as UTF-8."]


def test_damaged_utf8_is_not_garbled_in_silence():
    told = []
    read(b"Caf\xe9: " + "El niño soñaba con la montaña.\n".encode(), told.append)
    assert "was read as" in told[0]
    with pytest.raises(OptionError, match=r"as UTF-8 at byte 11 \(unexpected end"):
        read("El niño soñ".encode()[:-1])


PIECES = st.sampled_from(
    ["\x1b[31m", "\x1b(B", "\x1b$B", "~{<:Ky~}", "+AGE-", "\\", "@", "\x05", "\x15", "word " * 60]
)
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")


@settings(max_examples=300)
@given(st.lists(PIECES | CHARACTERS | st.sampled_from("abc \n\x01\x0f")).map("".join))
@example("\x1b[32mok\x1b[m\x0f\n")
@example("8=FIX.4.2\x019=65\x0135=A\x01")
@example("one\0two three four five six\n")
@example("#$%^&*(){}[]é→←█▓▒░ÃÂ\ufffd")
@example('<meta charset="shift_jis">C:\\temp ~')
@example('<?xml version="1.0" encoding="windows-1251"?><a>é</a>')
@example("x" * 300_000 + "é")
def test_valid_utf8_is_never_second_guessed(text):
    assert read(text.encode(), pytest.fail) == text


@pytest.mark.parametrize("rest", [" sales rose.\n", " \x1b[1mrose\x1b[m\f é\n"])
@pytest.mark.parametrize(
    "start",
    ["BMW", "MZ", "GIF89a", "ID3", "ARROW1", "RIFF to WAVE", "%PDF-", "x" * 257 + "ustar"],
    ids=lambda start: start[-8:],
)
def test_a_text_may_start_like_another_format(start, rest):
    assert read((start + rest).encode(), pytest.fail) == start + rest


@pytest.mark.parametrize("data", [bytes(100), bytes(range(256)), bytes(range(1, 256)), b"\0\1\2\3"])
def test_binary_files_are_refused(data):
    with pytest.raises(OptionError, match="binary"):
        read(data)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "PDF"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n" + b"stream\n" * MAX_BYTES, "PDF"),
        (rb"{\rtf1\ansi Hello\par}", "RTF"),
        (b"%!PS-Adobe-3.0\n(Hello) show\n", "PostScript"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500), "Office"),
        (zipped("word/document.xml"), "DOCX|wordprocessingml"),
        (zipped("notes.txt"), "ZIP"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "PNG"),
        (b"GIF89a\1\0\1\0\0\0\0;", "GIF"),
    ],
    ids=range(9),
)
def test_another_format_is_refused_by_its_name(data, named):
    with pytest.raises(OptionError, match=f"not text: its format is .*({named})"):
        read(data)


def test_a_huge_input_is_refused_unread():
    stream = io.BytesIO(b"x" * 2 * MAX_BYTES)
    with pytest.raises(OptionError, match="4 MB"):
        read_stream(stream, "f")
    assert stream.tell() == MAX_BYTES + 1


def test_a_file_cannot_close_its_own_fence():
    assert fenced("a.md", "```\nx\n```\n") == "a.md:\n````\n```\nx\n```\n````"
