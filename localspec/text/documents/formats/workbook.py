"""Reads a workbook with calamine. Each sheet becomes CSV, in which line n is row n."""

import csv
import datetime
import io
import re
import zipfile

from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from localspec.text.documents.formats.base import Extracted, Refusal, require_few_characters

# Python's lists of so many cells fit in the sandbox.
MAX_CELLS = 20_000_000
# A formula that no spreadsheet program has calculated, as in a file that a script wrote.
_NO_RESULT = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read(data: bytes) -> Extracted:
    extracted = Extracted("sheet")
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    except PasswordError as error:
        raise Refusal("is locked with a password. Save a copy without one.") from error
    hidden = []
    for sheet in workbook.sheets_metadata:
        if sheet.visible != SheetVisibleEnum.Visible:
            hidden.append(sheet.name)
        elif sheet.typ == SheetTypeEnum.WorkSheet:
            cells = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            extracted.add(_csv(cells), sheet.name)
    if hidden:
        extracted.notices.append(f"has hidden sheets, which were left out: {', '.join(hidden)}.")
    with zipfile.ZipFile(io.BytesIO(data)) as package:
        sheets = (name for name in package.namelist() if name.startswith("xl/worksheets/"))
        if any(_NO_RESULT.search(package.read(name)) for name in sheets):
            extracted.notices.append(
                "has formulas without results, whose cells were read as empty. "
                "Open and save it in a spreadsheet program."
            )
    return extracted


def _csv(sheet: CalamineSheet) -> str:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > MAX_CELLS:
        raise Refusal(f"has a sheet that spans over {MAX_CELLS:,} cells. Use a part of it.")
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for row in sheet.to_python(skip_empty_area=False, preserve_errors=True):
        while row and row[-1] == "":
            row.pop()
        writer.writerow(map(_cell, row))
        require_few_characters(text.tell())
    return text.getvalue().rstrip()


def _cell(value: object) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"  # Spreadsheets show no more digits, so 0.1 + 0.2 is 0.3.
        case CellError():
            return value.value
        case datetime.datetime():
            return value.isoformat(" ", "seconds")
    return " ".join(str(value).split())
