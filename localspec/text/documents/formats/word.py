"""Reads a Word document with Mammoth, as Markdown. Tracked changes count as accepted."""

import io
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

import mammoth

from localspec.text.documents.formats import web_page
from localspec.text.documents.formats.base import SCANNED_ADVICE, Extracted, Refusal
from localspec.text.documents.formats.word_numbering import NUMBER_MARK, with_numbers

_STYLES = "comment-reference => sup\np[style-name='Title'] => h1:fresh"
# Mammoth skips a simple field, such as a date or a figure's number, with the text inside it.
_SIMPLE_FIELD = re.compile(rb"</?w:fldSimple\b(?:[^>\"]|\"[^\"]*\")*>")
_UNREAD = {b"<m:oMath": "equations", b"<c:chart": "charts", b"<dgm:relIds": "diagrams"}
_UNREAD |= {b"<w:altChunk": "embedded documents"}


def read(data: bytes) -> Extracted:
    extracted, copy, unread = Extracted(), io.BytesIO(), set[str]()
    with zipfile.ZipFile(io.BytesIO(data)) as package, zipfile.ZipFile(copy, "w") as parts:
        for name in package.namelist():
            if name.endswith((".xml", ".rels")):
                part = _SIMPLE_FIELD.sub(b"", package.read(name))
                if name.startswith("word/document"):
                    unread |= {what for sign, what in _UNREAD.items() if sign in part}
                    part = with_numbers(package, part)
                parts.writestr(name, part)
        margins = dict.fromkeys(_margins(package))
        has_pictures = any("/media/" in name for name in package.namelist())
    html = mammoth.convert_to_html(
        copy,
        style_map=_STYLES,
        include_embedded_style_map=False,
        convert_image=mammoth.images.img_element(lambda image: {}),
    ).value
    # Word's own number takes the place of the one that counts from each list's start.
    text = re.sub(rf"(?:(?<!\d)\d+\. )?{NUMBER_MARK}", "", web_page.markdown(html, links=True))
    if has_pictures and not re.sub(r"\[Picture.*\]", "", text).strip():
        raise Refusal(f"has only pictures, and no text. {SCANNED_ADVICE}")
    extracted.add("\n\n".join([text, *margins]))
    if unread:
        what = " and ".join(sorted(unread))
        extracted.notices.append(f"has {what}, which were not read. A PDF of it has their text.")
    return extracted


def _margins(package: zipfile.ZipFile) -> Iterator[str]:
    """Headers and footers, which Mammoth leaves out. A letter has its sender there."""
    for name in sorted(package.namelist()):
        if found := re.fullmatch(r"word/(header|footer)\d*\.xml", name):
            paragraphs = ElementTree.fromstring(package.read(name)).iterfind(".//{*}p")
            lines = (
                "".join(run.text or " " for run in each.iter() if run.tag.endswith(("}t", "}tab")))
                for each in paragraphs
            )
            if text := " ".join(" ".join(dict.fromkeys(lines)).split()):
                yield f"[{found[1].title()}: {text}]"
