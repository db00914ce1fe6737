"""Reads the text of an HTML page as Markdown, with markdownify. Nothing is run or fetched."""

import re
import sys
from typing import Any

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from localspec.text import files
from localspec.text.documents.formats.base import Extracted, picture, table_cell

_UNSEEN = ("script", "style", "template", "svg", "video", "audio", "col", "colgroup")
# markdownify does not know these as blocks, and would join their words.
_BLOCKS = (
    *("title", "header", "footer", "nav", "main", "aside", "address", "figure", "center"),
    *("form", "fieldset", "legend", "button", "option", "details", "summary"),
)
_MAX_SPAN = 1000
# Each tag that an old page leaves open takes a few.
_MOST_FRAMES = 10_000


class _Converter(MarkdownConverter):
    def convert_img(self, el: Any, text: str, parent_tags: object) -> str:
        return picture(el["alt"]) if el.get("alt") else ""

    def convert_sup(self, el: Any, text: str, parent_tags: object) -> str:
        """Without a sign, ten squared would read as 102."""
        return f"^{text}" if text.strip() and not text.startswith("[") else text

    def convert_td(self, el: Any, text: str, parent_tags: object) -> str:
        return " " + table_cell(text) + " |" * _span(el, "colspan")

    convert_th = convert_td


def read(data: bytes) -> Extracted:
    sys.setrecursionlimit(_MOST_FRAMES)
    extracted = Extracted()
    charset = EncodingDetector.find_declared_encoding(data, is_html=True)
    source = files.decode_web_page(data, extracted.notices.append, bool(charset))
    extracted.add(markdown(source, links=False))
    return extracted


def markdown(source: str, links: bool) -> str:
    """With `links`, those to the web keep their addresses."""
    soup = BeautifulSoup(source, "lxml")
    for tag in soup.find_all(_UNSEEN):
        tag.extract()
    for tag in soup.find_all("math"):
        # Its bare text would make one half read as 12.
        tex = tag.find("annotation", encoding="application/x-tex")
        formula = tex.get_text() if tex else tag.get("alttext")
        tag.replace_with(f"${formula}$" if formula else str(tag))
    for tag in soup.select(".katex-html"):  # It draws the formula beside it once more.
        tag.extract()
    for tag in soup.find_all(_BLOCKS):
        tag.name = "div"
    for tag in soup.find_all("a"):
        if not (links and str(tag.get("href")).startswith("http")):
            tag.name = "span"
    for table in soup.find_all("table"):
        # markdownify takes the first row for the header only if nothing comes before it.
        for caption in table.find_all("caption", recursive=False):
            caption.name = "p"
            table.insert_before(caption)
        _square(soup, table)
    converter = _Converter(
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
    )
    text = re.sub(r"(?<![ \t])[ \t]+$", "", converter.convert_soup(soup), flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _square(soup: BeautifulSoup, table: Tag) -> None:
    """Repeats a cell in each row that it spans, so that the cells beside it keep their columns."""
    rows = [row for row in table.find_all("tr") if row.find_parent("table") is table]
    cells = [list(row.find_all(("td", "th"), recursive=False)) for row in rows]
    if table.find(("table", "pre")) or table.get("role") == "presentation":
        # It only lays the page out, and a cell of Markdown cannot hold lines.
        for tag in (table, *rows, *(cell for own in cells for cell in own)):
            tag.name = "div"
        return
    for at, own in enumerate(cells):
        column = 0
        for cell in own:
            for below in range(at + 1, min(at + _span(cell, "rowspan"), len(rows))):
                copy = soup.new_tag("td", attrs={"colspan": str(_span(cell, "colspan"))})
                copy.string = cell.get_text(" ")
                index = start = 0
                while index < len(cells[below]) and start < column:
                    start += _span(cells[below][index], "colspan")
                    index += 1
                cells[below].insert(index, copy)
            column += _span(cell, "colspan")
        rows[at].clear()
        rows[at].extend(own)


def _span(cell: Tag, name: str) -> int:
    given = str(cell.get(name))
    return max(1, min(int(given[:9]), _MAX_SPAN)) if given.isdecimal() else 1
