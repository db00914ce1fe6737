"""Works out the numbers of Word's lists and headings. A file stores only the rules for them."""

import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

# Each number that is written into the text starts with this, which is no character of any text.
NUMBER_MARK = "\ufdd0"
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_LEVELS, _LARGEST_SPELLED = 9, 3999


def with_numbers(package: zipfile.ZipFile, document: bytes) -> bytes:
    """The document, with each numbered paragraph's number at the start of its text."""
    if "word/numbering.xml" not in package.namelist():
        return document
    root, numbering = ElementTree.fromstring(document), _Numbering(package)
    for paragraph in list(_shown_paragraphs(root)):
        if label := numbering.next_label(paragraph):
            space = paragraph.tag.removesuffix("p")
            run = Element(f"{space}r")
            ElementTree.SubElement(run, f"{space}t").text = f"{NUMBER_MARK}{label} "
            paragraph.insert(1, run)
    numbered: bytes = ElementTree.tostring(root)
    return numbered


class _Numbering:
    """Lists that share a definition count on from each other, unless one sets its own start."""

    def __init__(self, package: zipfile.ZipFile) -> None:
        rules = ElementTree.fromstring(package.read("word/numbering.xml"))
        has_styles = "word/styles.xml" in package.namelist()
        styles = ElementTree.fromstring(package.read("word/styles.xml") if has_styles else "<a/>")
        self._styles = _by("styleId", styles, "style")
        self._lists = _by("numId", rules, "num")
        self._definitions = _by("abstractNumId", rules, "abstractNum")
        self._counts: dict[Element, dict[int, int]] = {}
        self._restarted: set[Element] = set()

    def next_label(self, paragraph: Element) -> str:
        """Counts the paragraph. One with a bullet, or outside any list, has no label."""
        own = self._lists.get(self._inherited(paragraph, "numId"))
        if own is None or (definition := self._definition_of(own)) is None:
            return ""
        overrides = _by("ilvl", own, "lvlOverride")
        levels = _by("ilvl", definition, "lvl")
        levels |= {at: new for at, each in overrides.items() for new in each.iterfind("{*}lvl")}
        if (at := self._inherited(paragraph, "ilvl") or "0") not in levels or not at.isdecimal():
            return ""
        depth, counts = int(at), self._counts.setdefault(definition, {})
        starts = [int(_value(levels.get(str(n)), "start") or 0) for n in range(_LEVELS)]
        counts[depth] = counts.get(depth, starts[depth] - 1) + 1
        if (start := _value(overrides.get(at), "startOverride")) and (
            overrides[at] not in self._restarted
        ):
            self._restarted.add(overrides[at])
            counts[depth] = int(start)
        for level in range(_LEVELS):
            if level < depth:
                counts.setdefault(level, starts[level])
            elif level > depth:
                counts.pop(level, None)
        is_legal = levels[at].find("{*}isLgl") is not None

        def number(found: re.Match[str]) -> str:
            level = int(found[1]) - 1
            kind = "decimal" if is_legal else _value(levels.get(str(level)), "numFmt")
            return _spelled(counts.get(level, starts[level]), kind)

        if _value(levels[at], "numFmt") == "bullet":
            return ""
        return re.sub("%([1-9])", number, _value(levels[at], "lvlText")).strip()

    def _definition_of(self, own: Element) -> Element | None:
        """A definition may only name the style whose list has the real one."""
        definition = self._definitions.get(_value(own, "abstractNumId"))
        style = self._styles.get(_value(definition, "numStyleLink"))
        linked = self._lists.get(_value(style, "pPr/numPr/numId"))
        return self._definitions.get(_value(linked, "abstractNumId"), definition)

    def _inherited(self, paragraph: Element, name: str) -> str:
        """A setting of the paragraph's list, from itself or from the nearest of its styles."""
        holder: Element | None = paragraph
        parent = _value(paragraph, "pPr/pStyle")
        for _ in range(len(self._styles) + 1):
            if (value := _value(holder, f"pPr/numPr/{name}")) or holder is None:
                return value
            parent = _value(holder := self._styles.get(parent), "basedOn")
        return ""


def _shown_paragraphs(element: Element) -> Iterator[Element]:
    """A text box is stored in two forms, of which Mammoth reads the fallback."""
    for child in element:
        if child.tag.endswith("}p") and child.find("{*}pPr/{*}rPr/{*}del") is None:
            yield child
        if not child.tag.endswith("}Choice"):
            yield from _shown_paragraphs(child)


def _spelled(number: int, kind: str) -> str:
    if kind == "none":
        return ""
    if not (0 < number <= _LARGEST_SPELLED and kind.endswith(("Letter", "Roman"))):
        return f"{number:02}" if kind == "decimalZero" else str(number)
    if kind.endswith("Letter"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        text = ""
        for letters, worth in _ROMAN.items():
            text, number = text + letters * (number // worth), number % worth
    return text.upper() if kind.startswith("upper") else text


def _by(key: str, parent: Element, tag: str) -> dict[str, Element]:
    return {_attribute(each, key): each for each in parent.iterfind(f"{{*}}{tag}")}


def _value(parent: Element | None, path: str) -> str:
    found = None if parent is None else parent.find("{*}" + path.replace("/", "/{*}"))
    return "" if found is None else _attribute(found, "val")


def _attribute(element: Element, name: str) -> str:
    return element.get(f"{element.tag.partition('}')[0]}}}{name}", "")
