"""Writes small documents in each format, as bytes."""

import io
import zipfile
import zlib

import pptx
import xlsxwriter
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

# A page's content that is one picture, as a scanner makes it.
SCAN = b"q 612 0 0 792 0 0 cm /Scan Do Q "
_OFFICE = "http://schemas.openxmlformats.org"
WORD = f'xmlns:w="{_OFFICE}/wordprocessingml/2006/main"'


def drawn(text, x=50, y=750):
    lines = (line.encode("cp1252").hex().encode() for line in text.split("\n"))
    return b"BT /Font 10 Tf 12 TL %d %d Td %s ET " % (x, y, b"".join(b"<%s> ' " % s for s in lines))


def pdf(*pages, catalog=b"", page_keys=b"", trailer=b"", more=()):
    """A page is its text, or its content's bytes. The objects of `more` are numbered from 3."""
    image = b"/Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8/Length 1"
    objects = [b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog, b"", *more]
    objects.append(b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>")
    objects.append(b"<<%s>>stream\n\x80\nendstream" % image)
    resources = b"<</Font<</Font %d 0 R>>/XObject<</Scan %d 0 R>>>>" % (
        len(objects) - 1,
        len(objects),
    )
    kids = b""
    for page in pages:
        data = zlib.compress(drawn(page) if isinstance(page, str) else page)
        objects.append(
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(data), data)
        )
        keys = b"/MediaBox[0 0 612 792]/Resources %s/Contents %d 0 R" % (resources, len(objects))
        objects.append(b"<</Type/Page/Parent 2 0 R%s%s>>" % (keys, page_keys))
        kids += b"%d 0 R " % len(objects)
    objects[1] = b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))
    body, table = bytearray(b"%PDF-1.4\n"), b"0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    size = len(objects) + 1
    end = b"trailer<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF" % (size, trailer, len(body))
    return bytes(body) + b"xref\n0 %d\n" % size + table + end


def locked_pdf():
    keys = b"/Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>" % (b"11" * 32, b"22" * 32)
    return pdf("Secret", more=[b"<<%s>>" % keys], trailer=b"/Encrypt 3 0 R/ID[<00><00>]")


def manual(pages, facts):
    """A PDF of like pages. `facts` has a further line for some of them, by their numbers."""
    filler = "The pump of unit {0} is checked by the crew, and the result is written in the log.\n"
    texts = (filler.format(n) * 9 + facts.get(n, "") for n in range(1, pages + 1))
    return pdf(*texts)


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def paragraph(text):
    return f'<w:p><w:r><w:t xml:space="preserve">{text}</w:t></w:r></w:p>'


def docx(body, header="", more=()):
    spaces = f'{WORD} xmlns:m="{_OFFICE}/officeDocument/2006/math"'
    return zipped(
        {
            "[Content_Types].xml": f'<Types xmlns="{_OFFICE}/package/2006/content-types"/>',
            "word/document.xml": f"<w:document {spaces}><w:body>{body}</w:body></w:document>",
            "word/header1.xml": f"<w:hdr {spaces}>{paragraph(header)}</w:hdr>",
            **dict(more),
        }
    )


def xlsx(sheets, hidden=()):
    """`sheets` has each sheet's rows by its name."""
    options = {"in_memory": True, "default_date_format": "dd/mm/yyyy"}
    with xlsxwriter.Workbook(data := io.BytesIO(), options) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if name in hidden:
                sheet.hide()
    return data.getvalue()


def presentation():
    """Two slides: one with a list, a group and notes, and one with a table and a chart."""
    deck, box = pptx.Presentation(), (0, 0, 10**6, 10**6)
    first, second = (deck.slides.add_slide(deck.slide_layouts[n]) for n in (1, 5))
    first.shapes.title.text, first.placeholders[1].text = "Été", "One\nTwo"
    first.shapes.add_group_shape().shapes.add_textbox(*box).text = "Grouped"
    first.notes_slide.notes_text_frame.text = "Speak up."
    table = second.shapes.add_table(1, 2, *box).table
    table.cell(0, 0).text, table.cell(0, 1).text = "Left", "Right"
    sales = CategoryChartData()
    sales.categories = ["May", "June"]
    sales.add_series("Sales", [3, 4.5])
    second.shapes.add_chart(XL_CHART_TYPE.LINE, *box, sales)
    deck.save(data := io.BytesIO())
    return data.getvalue()
