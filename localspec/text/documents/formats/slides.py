"""Reads a presentation with python-pptx: each slide's title, its other shapes, and its notes."""

import io
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

import pptx
from pptx.shapes.group import GroupShape
from pptx.shapes.picture import Picture

from localspec.text.documents.document import numbered
from localspec.text.documents.formats.base import (
    SCANNED_ADVICE,
    Extracted,
    Refusal,
    picture,
    table_cell,
)

# python-pptx does not list a shape that has two forms, as one with an equation has.
_UNLISTED = ".//p:spTree//*[local-name()='AlternateContent']"


def read(data: bytes) -> Extracted:
    extracted, unread = Extracted("slide"), []
    has_text = has_pictures = False
    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, start=1):
        title = slide.shapes.title
        lines = [f"# {' '.join(title.text.split())}"] if title and title.text.strip() else []
        # The order of the shapes is the one that PowerPoint calls the reading order.
        lines += _lines(shape for shape in slide.shapes if shape != title)
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes and notes.text.strip():
            lines.append(f"Notes: {notes.text}")
        if slide.element.xpath(_UNLISTED):
            unread.append(number)
        has_text |= any(not line.startswith("[Picture") for line in lines)
        has_pictures |= any(line.startswith("[Picture") for line in lines)
        extracted.add("\n".join(lines).replace("\v", "\n"), number)
    if has_pictures and not has_text:
        raise Refusal(f"has only pictures, and no text. {SCANNED_ADVICE}")
    if unread:
        extracted.notices.append(
            f"has equations or other shapes that were not read, on {numbered('slide', unread)}. "
            "A PDF of it has their text."
        )
    return extracted


def _lines(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _lines(shape.shapes)
        elif isinstance(shape, Picture):
            yield picture("".join(shape.element.xpath("./*/p:cNvPr/@descr")))
        elif shape.has_text_frame:
            paragraphs = shape.text_frame.paragraphs
            yield from ("  " * each.level + each.text for each in paragraphs if each.text.strip())
        elif getattr(shape, "has_table", False):
            yield from (_row(cell.text for cell in row.cells) for row in shape.table.rows)
        elif shape.has_chart:
            yield from _chart(shape.chart)
        else:
            for diagram in shape.element.xpath(".//@r:dm"):
                points = ElementTree.fromstring(shape.part.related_part(diagram).blob)
                texts = ("".join(each.itertext()) for each in points.iterfind(".//{*}p"))
                yield from filter(str.strip, texts)


def _chart(chart: Any) -> Iterator[str]:
    title = chart.chart_title.text_frame.text if chart.has_title else ""
    yield f"[Chart: {title}]" if title else "[Chart]"
    try:
        for plot in chart.plots:
            yield _row(["", *plot.categories])
            for series in plot.series:
                values = ("" if value is None else f"{value:.15g}" for value in series.values)
                yield _row([series.name, *values])
    except (ValueError, NotImplementedError):
        yield "[This kind of chart was not read.]"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(table_cell, cells))} |"
