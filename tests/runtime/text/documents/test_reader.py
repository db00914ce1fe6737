import datetime
import io
import re
import zipfile

import pytest

from localspec import OptionError
from localspec.text.documents import child, reader
from localspec.text.documents.folders import read_folder
from localspec.text.documents.formats import base
from localspec.text.documents.reader import read_data, read_file
from tests.support.documents import (
    SCAN,
    WORD,
    docx,
    drawn,
    locked_pdf,
    paragraph,
    pdf,
    presentation,
    xlsx,
    zipped,
)

OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500)


@pytest.fixture(autouse=True, scope="module")
def _one_process():
    with reader.one_process():
        yield


def rezipped(data, name, old, new):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    assert old in members[name]
    return zipped(members | {name: members[name].replace(old, new)})


def test_a_pdf_gives_its_pages_with_each_column_whole():
    columns = drawn("Left one\nleft two") + drawn("Right one\nright two", x=320)
    document = read_data(pdf(columns, "", "Café “à” €5\n[Page 9]"), "a.pdf")
    assert [(number, text.split()) for number, text in document.sections] == [
        ("1", ["Left", "one", "left", "two", "Right", "one", "right", "two"]),
        ("2", []),
        ("3", ["Café", "“à”", "€5", "[Page", "9]"]),
    ]
    assert (document.length, document.notices) == ("3 pages", ())


def test_a_cell_of_a_pdf_s_table_stands_under_its_heading():
    rows = [["Item", "Debit", "Credit"], ["Rent of May", "", "700"], ["", "12", ""], ["The end."]]
    cells = (
        drawn(text, 50 + 100 * column, 700 - 12 * line)
        for line, row in enumerate(rows)
        for column, text in enumerate(row)
    )
    _, head, rent, fee, end = read_data(pdf(b"".join(cells)), "a.pdf").text.split("\n")
    assert (rent.index("700"), fee.index("12")) == (head.index("Credit"), head.index("Debit"))
    assert (rent[:13], end) == ("Rent of May  ", "The end.")


def test_a_word_that_a_line_break_split_is_whole_and_a_name_keeps_its_hyphen():
    split = "the main-\ntenance of Baden-\nBaden is well-\nknown"
    [(_, text), _] = read_data(pdf(split, "Maintenance, well-known"), "a.pdf").sections
    assert text.strip() == "the maintenance of Baden-Baden is well-known"


def test_a_document_that_splits_no_words_keeps_every_hyphen():
    assert read_data(pdf("a well-\nknown town"), "a.pdf").text == "[Page 1]\na well-known town"


def test_a_form_gives_what_was_typed_into_it():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(Name)/V(Ada)/Rect[0 0 99 20]>>"
    note = b"<</Type/Annot/Subtype/FreeText/Contents(Paid)/Rect[0 0 99 20]>>"
    keys = {"catalog": b"/AcroForm<</Fields[3 0 R]>>", "page_keys": b"/Annots[3 0 R 4 0 R]"}
    text = read_data(pdf("Form", more=[field, note], **keys), "a.pdf").text
    assert text == "[Page 1]\nForm\n[Field Name: Ada]\n[Comment: Paid]"


def test_the_scanned_pages_of_a_pdf_are_named():
    recognised = SCAN + drawn("This page has been through OCR, so it has text too.\n" * 3)
    document = read_data(pdf("Cover", SCAN, SCAN + drawn("3"), recognised, SCAN), "a.pdf")
    [notice] = document.notices
    assert notice.startswith("a.pdf is partly scanned: pages 2–3, 5 could not be read.")
    assert [n for n, text in document.sections if "was not read" in text] == ["2", "3", "5"]


def test_a_long_stamp_in_the_margin_does_not_hide_a_scan():
    stamp = (
        "This content was downloaded from an archive, as page {}.\nAll use is subject to its terms."
    )
    pages = [SCAN + drawn(stamp.format(number), y=50) for number in (9, 10, 11)]
    with pytest.raises(OptionError, match="is scanned"):
        read_data(pdf(*pages), "a.pdf")
    pages[1] += drawn("This page has been through OCR, so it has text too.\n" * 3, y=600)
    assert "pages 1, 3 could not be read" in read_data(pdf(*pages), "a.pdf").notices[0]


def test_word_s_lists_and_headings_have_the_numbers_that_word_shows():
    def level(at, kind, text, start=1):
        values = {"start": start, "numFmt": kind, "lvlText": text}
        rules = "".join(f'<w:{name} w:val="{value}"/>' for name, value in values.items())
        return f'<w:lvl w:ilvl="{at}">{rules}</w:lvl>'

    def in_list(number, at=0):
        return f'<w:numPr><w:ilvl w:val="{at}"/><w:numId w:val="{number}"/></w:numPr>'

    def styled(text, settings):
        return paragraph(text).replace("<w:p>", f"<w:p><w:pPr>{settings}</w:pPr>")

    definitions = [
        level(0, "decimal", "%1.", 7) + level(1, "lowerLetter", "%1(%2)"),
        level(0, "upperRoman", "Part %1", 4),
        level(0, "bullet", "o"),
    ]
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    rules = "".join(
        f'<w:abstractNum w:abstractNumId="{at}">{each}</w:abstractNum>'
        for at, each in enumerate(definitions)
    )
    for number, (used, more) in enumerate([(0, ""), (1, ""), (2, ""), (0, restart)], start=1):
        rules += f'<w:num w:numId="{number}"><w:abstractNumId w:val="{used}"/>{more}</w:num>'
    style = (
        f'<w:style w:type="paragraph" w:styleId="Heading1"><w:pPr>{in_list(2)}</w:pPr></w:style>'
    )
    body = styled("Terms", '<w:pStyle w:val="Heading1"/>') + styled("Rent", in_list(1))
    body += styled("Due", in_list(1, 1)) + styled("Late", in_list(1, 1)) + paragraph("But:")
    body += styled("Pets", in_list(1)) + styled("Cats", in_list(1, 1)) + paragraph("Then:")
    body += styled("Sign", in_list(4)) + styled("Send", in_list(4)) + styled("Dot", in_list(3))
    parts = {"numbering": rules, "styles": style}
    more = {
        f"word/{name}.xml": f"<w:{name} {WORD}>{part}</w:{name}>" for name, part in parts.items()
    }
    text = read_data(docx(body, more=more), "a.docx").text
    assert [line.strip() for line in text.split("\n") if line] == [
        *("# Part IV Terms", "7. Rent", "7(a) Due", "7(b) Late", "But:", "8. Pets", "8(a) Cats"),
        *("Then:", "1. Sign", "2. Send", "- Dot"),
    ]


def test_a_word_document_keeps_its_structure():
    def cell(text, merge=""):
        return f"<w:tc><w:tcPr>{merge}</w:tcPr>{paragraph(text)}</w:tc>"

    rows = [
        cell("Region") + cell("Town"),
        cell("North", '<w:vMerge w:val="restart"/>') + cell("Tromsø"),
        cell("", "<w:vMerge/>") + cell("Bodø"),
    ]
    body = (
        '<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>Re\u0301sumé</w:t></w:r></w:p>'
    )
    body += '<w:p><w:fldSimple w:instr="DATE"><w:r><w:t>1 May</w:t></w:r></w:fldSimple>'
    body += "<w:del><w:r><w:delText>Gone</w:delText></w:r></w:del><m:oMath/></w:p>"
    body += paragraph("a_b * &lt;i&gt;")
    body += f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"
    document = read_data(docx(body, header="ACME"), "a.docx")
    assert document.text.split("\n\n") == [
        "# Résumé",
        "1 May",
        "a_b * <i>",
        "| Region | Town |\n| --- | --- |\n| North | Tromsø |\n| North | Bodø |",
        "[Header: ACME]",
    ]
    assert document.notices[0].startswith("a.docx has equations, which were not read.")


def test_a_workbook_gives_csv_in_which_a_line_is_a_row():
    row = ["", "Zoë,\nBo", 0.1 + 0.2, 12345678901, True, datetime.date(2024, 2, 1), "007"]
    sheets = {"Sales": [["Title"], [], row], "Old": [["x"]], "Empty": []}
    document = read_data(xlsx(sheets, hidden=["Old"]), "a.xlsx")
    assert [(name, text.rstrip()) for name, text in document.sections] == [
        ("Sales", 'Title\n\n,"Zoë, Bo",0.3,12345678901,TRUE,2024-02-01,007'),
        ("Empty", ""),
    ]
    assert document.notices == ("a.xlsx has hidden sheets, which were left out: Old.",)


def test_a_formula_gives_its_result_or_a_notice():
    saved, sheet = xlsx({"A": [["Sum", "=1+2"]]}), "xl/worksheets/sheet1.xml"
    document = read_data(rezipped(saved, sheet, b"f><v>0<", b"f><v>3<"), "a.xlsx")
    assert (document.text, document.notices) == ("[Sheet A]\nSum,3", ())
    document = read_data(rezipped(saved, sheet, b"f><v>0<", b"f><v><"), "a.xlsx")
    assert "formulas without results" in document.notices[0]


def test_a_presentation_gives_its_slides():
    assert read_data(presentation(), "a.pptx").text == (
        "[Slide 1]\n# Été\nOne\nTwo\nGrouped\nNotes: Speak up.\n\n"
        "[Slide 2]\n| Left | Right |\n[Chart]\n|  | May | June |\n| Sales | 3 | 4.5 |"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_web_page_gives_its_text_or_its_source(tmp_path, encoding):
    source = (
        f'<meta charset="{encoding}">'
        "<title>Café</title><style>p {}</style><script>go()</script><nav>Home</nav><main>Up</main>"
        "<h2>Crème brûlée</h2><p>10<sup>2</sup> <a href='http://x'>eggs</a><ul><li>One<li>Two</ul>"
    )
    (path := tmp_path / "a.html").write_bytes(source.encode(encoding))
    page = read_file(path)
    assert page.text == "Café\n\nHome\n\nUp\n\n## Crème brûlée\n\n10^2 eggs\n\n- One\n- Two"
    assert read_file(re.search(r"which (view-source:.*) has", page.notices[-1])[1]).text == source


def test_a_table_as_libreoffice_writes_it_has_its_heading():
    source = b"<table>\n<col/>\n<tr>\n<td>A</td>\n<td>B</td>\n</tr><tr><td><td>2</table>"
    assert read_data(source, "a.html").text == "| A | B |\n| --- | --- |\n|  | 2 |"


HALF = "<mfrac><mn>1</mn><mn>2</mn></mfrac>"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<table><tr><th>a|b<th>c</table>", "| a\\|b | c |\n| --- | --- |"),
        (f"<math>{HALF}</math>", f"<math>{HALF}</math>"),
        (f"<math alttext='1/2'>{HALF}</math>", "$1/2$"),
        (
            f"<math>{HALF}<annotation encoding='application/x-tex'>1/2</annotation></math>"
            "<span class='katex-html'>21</span>",
            "$1/2$",
        ),
        pytest.param("<font>" * 1000 + "Deep", "Deep", id="unclosed"),
    ],
)
def test_markup_does_not_change_what_a_page_says(source, text):
    assert read_data(source.encode(), "a.html").text == text


def test_a_page_that_is_only_a_program_gives_its_source():
    assert read_data(b"<script>go()</script>", "a.html").text == "<script>go()</script>"


def test_a_format_is_known_by_its_content():
    assert read_data(pdf("Hi"), "download").text == "[Page 1]\nHi"
    assert read_data(b"Plain %PDF-1.4", "a.docx").text == "Plain %PDF-1.4"
    assert read_data(b"<table><tr><td>1<td>2</table>", "a.xls").text.startswith("| 1 | 2 |")


REFUSED = {
    "is scanned.* OCR": pdf(SCAN, "", SCAN + drawn("Scanned with a phone")),
    "only as shapes": pdf(b"0 0 m 9 9 l S " * 99),
    "is locked with a password": locked_pdf(),
    "is locked with a": OLD_OFFICE + "EncryptedPackage".encode("utf-16-le"),
    "old binary format.* Save it as DOCX": OLD_OFFICE,
    "damaged or incomplete PDF": pdf("Cut")[:60],
    "damaged or incomplete": docx(paragraph("Cut"))[:-40],
    "cannot be read: .*tag": docx("<w:p>"),
    "has no text": pdf(""),
    "only pictures": docx("<w:p/>", more={"word/media/1.png": ""}),
    "ZIP archive": zipped({"a.txt": "a"}),
    "OpenDocument": zipped({"mimetype": "application/vnd.oasis.opendocument.text"}),
    "over 5,000 pages": pdf("a").replace(b"/Count 1", b"/Count 5001"),
    "spans over 20,000,000 cells": xlsx({"A": [["a"], *[[]] * 2000, [*[""] * 10000, "b"]]}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_file_that_cannot_be_read_says_why(reason):
    with pytest.raises(OptionError, match=f"^the file .*{reason}"):
        read_data(REFUSED[reason], "the file")


def test_a_package_that_unpacks_to_too_much_is_refused_unpacked(monkeypatch):
    monkeypatch.setattr(child, "MAX_UNPACKED_BYTES", 10**6)
    assert child.extract("zip", docx(" " * 10**6)).startswith("unpacks to over 1 MB")


def test_too_much_text_is_refused(monkeypatch):
    monkeypatch.setattr(base, "MAX_CHARACTERS", 100)
    for kind, data in ("pdf", pdf(*["word " * 9] * 3)), ("zip", xlsx({"A": [["word"]] * 30})):
        assert child.extract(kind, data).startswith("has over 100 characters")


def test_a_document_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(reader, "MAX_SECONDS", 0.05)
    with pytest.raises(OptionError, match=r"cannot be read: it takes over 0\.05 s"):
        read_data(docx(paragraph("a") * 100_000), "a.docx")


def test_a_document_is_parsed_once(monkeypatch):
    first = read_data(pdf("Once"), "a.pdf")
    monkeypatch.setattr(reader, "_in_sandbox", pytest.fail)
    assert read_data(pdf("Once"), "b.pdf").text == first.text


def test_a_folder_names_what_it_left_out(tmp_path):
    files = {"a.pdf": pdf("Hi"), "b.html": b"<p>Hi</p>", "scan.pdf": pdf(SCAN), ".env": b"a"}
    files |= {".gitignore": b"out", "out/a.txt": b"a"} | {f"x{n}.doc": OLD_OFFICE for n in range(6)}
    for name, data in files.items():
        (path := tmp_path / "f" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    folder = read_folder(tmp_path / "f")
    texts = {document.name: document.text for document in folder.documents}
    assert (texts, folder.unread) == ({"f/a.pdf": "[Page 1]\nHi", "f/b.html": "<p>Hi</p>"}, 7)
    assert folder.notices[0].startswith("Left out: f/scan.pdf is scanned")
    assert folder.notices[-2:] == [
        "Also left out, as they cannot be read: f/x4.doc, f/x5.doc.",
        "Left out as hidden, linked or ignored by Git: f/.env, f/.gitignore, f/out/.",
    ]


@pytest.mark.parametrize(
    ("charset", "text"),
    [
        ("iso-8859-1", "Grüße, señor"),
        ("iso-8859-2", "Zażółć gęślą jaźń"),
        ("iso-8859-7", "Καλημέρα, Άννα"),
        ("iso-8859-15", "5 € pour un œuf"),
        ("koi8-r", "Привет"),
    ],
)
def test_a_web_page_is_read_in_the_encoding_that_it_names(charset, text):
    page = f'<meta charset="{charset}"><p>{text}</p>'.encode(charset)
    assert read_data(page, "page.html").text == text


def test_a_table_with_a_caption_keeps_its_header():
    page = b"<table><caption>Sales</caption><tr><th>a</th></tr><tr><td>1</td></tr></table>"
    assert read_data(page, "page.html").text == "Sales\n\n| a |\n| --- |\n| 1 |"


@pytest.mark.parametrize("text", ["Total: £5", "Grüße aus Köln"])
def test_a_web_page_that_names_no_encoding_is_not_taken_for_a_rare_one(text):
    assert read_data(f"<p>{text}</p>".encode("cp1252"), "page.html").text == text
