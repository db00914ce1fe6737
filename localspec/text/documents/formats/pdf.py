"""Reads a PDF with PDFium, in the order in which its text is drawn.

Word processors and TeX draw text in reading order, a column at a time.
"""

import ctypes
import re
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from localspec.text.documents.document import numbered
from localspec.text.documents.formats.base import SCANNED_ADVICE, Extracted, Refusal
from localspec.text.documents.formats.pdf_layout import aligned

# A scan may carry so many characters of real text, such as the scanner's name, and any number in
# its margins, such as an archive's terms of use.
_STAMP_CHARACTERS, _MARGIN_SHARE = 80, 0.09
# A page with no text and more shapes than this has its letters as outlines.
_BLANK_SHAPES = 50
# PDFium joins the halves of a word that a line break split, and puts this in place of the hyphen.
_BREAK = re.compile(r"(?<!\w)(\w*)[\x02\ufffe](?=(\w*))")
# These are what the letters of a font without a character map become.
_UNMAPPED = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_COMMENTS = (raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_HIGHLIGHT)


def read(data: bytes) -> Extracted:
    extracted, scanned = Extracted("page"), []
    has_text = False
    with _opened(data) as pdf:
        extracted.require_few_sections(len(pdf))
        for number, (page, text) in enumerate(zip(pdf, _texts(pdf), strict=True), start=1):
            if _is_scanned(page, text):
                scanned.append(number)
                text = f"{text}\n[This page is a picture, which was not read.]".lstrip()
            elif len(_UNMAPPED.findall(text)) > len("".join(text.split())) / 2:
                scanned.append(number)
                text = "[This page's font has no character map, so it was not read.]"
            else:
                has_text |= bool(text)
            extracted.add("\n".join([text, *_annotations(pdf, page)]), number)
            page.close()
    if scanned and not has_text:
        raise Refusal(f"is scanned, or has its text only as shapes. {SCANNED_ADVICE}")
    if scanned:
        pages = numbered("page", scanned)
        extracted.notices.append(f"is partly scanned: {pages} could not be read. {SCANNED_ADVICE}")
    return extracted


def _opened(data: bytes) -> Any:
    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refusal("is locked with a password. Save a copy without one.") from error
        raise Refusal("is a damaged or incomplete PDF. Download or save it again.") from error
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise Refusal("is an XFA form, which only Adobe's programs show. Print it to a new PDF.")
    pdf.init_forms()
    return pdf


def _texts(pdf: Any) -> list[str]:
    pages = Extracted()  # It holds the text within its limit.
    for number, page in enumerate(pdf):
        pages.add("\n".join(aligned(page.get_textpage()).splitlines()), number)
        page.close()
    return _rejoined([text for _, text in pages.sections])


def _rejoined(texts: list[str]) -> list[str]:
    """A hyphen at a line's end may be the word's own, as most word processors split no words.

    It is dropped only if the document has a split word elsewhere in one piece, and never has this
    word with the hyphen.
    """
    whole = "\n".join(texts).lower()
    words = set(re.findall(r"\w+", whole))
    compounds = set(re.findall(r"\b(\w+)-(?=(\w+))", whole))
    splits_words = any(start + end in words for start, end in _BREAK.findall(whole) if end)

    def joined(found: re.Match[str]) -> str:
        start, end = found.groups()
        is_split = splits_words and start[-1:].islower() and end[:1].islower()
        return start if is_split and (start.lower(), end.lower()) not in compounds else f"{start}-"

    return [_BREAK.sub(joined, text) for text in texts]


def _is_scanned(page: Any, text: str) -> bool:
    left, bottom, right, top = page.get_bbox()
    margin = _MARGIN_SHARE * min(right - left, top - bottom)
    inside = left + margin, bottom + margin, right - margin, top - margin
    if len(" ".join(page.get_textpage().get_text_bounded(*inside).split())) > _STAMP_CHARACTERS:
        return False
    shapes = list(page.get_objects())
    images = [shape for shape in shapes if shape.type == raw.FPDF_PAGEOBJ_IMAGE]
    if not text:
        return bool(images) or len(shapes) > _BLANK_SHAPES
    bounds = (image.get_bounds() for image in images)
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(covered > page.get_width() * page.get_height() / 2)


def _annotations(pdf: Any, page: Any) -> Iterator[str]:
    """What was typed into a form's fields, and comments. Neither is part of the page's text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET and pdf.formenv:
            field = pdf.formenv, annotation
            name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field)
            if value := _string(raw.FPDFAnnot_GetFormFieldValue, *field):
                yield f"[Field {name or _string(raw.FPDFAnnot_GetFormFieldName, *field)}: {value}]"
        elif kind in _COMMENTS and (
            comment := _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        ):
            yield f"[Comment: {comment}]"
        raw.FPDFPage_CloseAnnot(annotation)


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (raw.FPDF_WCHAR * (size // 2))()
    getter(*arguments, buffer, ctypes.sizeof(buffer))
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").split())
