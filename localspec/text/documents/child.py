"""The sandbox's side of reading a document: it chooses the format's reader, and runs it."""

import importlib
import io
import zipfile

from localspec.errors import OptionError
from localspec.text.documents.formats.base import Extracted, Refusal

MAX_UNPACKED_BYTES = 500_000_000
_FOLDERS = {"word/": "word", "xl/": "workbook", "ppt/": "slides"}
_OPEN_DOCUMENT = b"application/vnd.oasis.opendocument."


def extract(kind: str, data: bytes) -> Extracted | str:
    """The document, or why it is refused. `kind` is a module of `formats`, or `zip`."""
    try:
        module = _format_in(data) if kind == "zip" else kind
        reader = importlib.import_module(f"localspec.text.documents.formats.{module}")
        extracted: Extracted = reader.read(data)
    except (Refusal, OptionError) as refusal:
        return str(refusal).strip()
    return extracted


def _format_in(data: bytes) -> str:
    try:
        package = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile as error:
        raise Refusal("is damaged or incomplete. Download or save it again.") from error
    if sum(member.file_size for member in package.infolist()) > MAX_UNPACKED_BYTES:
        raise Refusal(f"unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Use a part of it.")
    names = package.namelist()
    if "[Content_Types].xml" in names:
        for folder, module in _FOLDERS.items():
            if any(name.startswith(folder) for name in names):
                return module
    if "mimetype" in names and (kind := package.read("mimetype")).startswith(_OPEN_DOCUMENT):
        if kind.startswith(_OPEN_DOCUMENT + b"spreadsheet"):
            return "workbook"
        raise Refusal("is an OpenDocument file. Save it as PDF, DOCX or PPTX.")
    raise Refusal("is a ZIP archive of a kind that is not read. Unpack it, or save it as PDF.")
