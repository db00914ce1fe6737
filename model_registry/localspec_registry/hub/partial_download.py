"""Downloads some of a GGUF file's tensors, with all of its metadata, as a GGUF file of their own.

The hub's hash covers only a whole file, so nothing verifies these bytes. They all come from one
commit, and the download resumes.
"""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import httpx2

from localspec_registry import hub, storage
from localspec_registry.errors import ModelFileError, UnavailableError
from localspec_registry.hub import RemoteFile
from localspec_registry.hub.download import partial_path, require_space
from localspec_registry.metadata import gguf_copy
from localspec_registry.metadata.header import Header, Tensor, read_header
from localspec_registry.progress import Progress, Report

# A piece of the new file is either given bytes, or a range of the remote file's.
_Piece = bytes | range


def download_tensors(
    file: RemoteFile, header: Header, tensors: Sequence[Tensor], path: Path, report: Report
) -> None:
    pieces, partial = _pieces(header, tensors), partial_path(file, path)
    total = sum(map(len, pieces))
    require_space(path.parent, total - (partial.stat().st_size if partial.exists() else 0))

    def fetch_rest() -> None:
        with partial.open("ab") as output:
            start = 0
            for piece in pieces:
                rest = piece[output.tell() - start :]
                if isinstance(rest, bytes):
                    output.write(rest)
                elif rest:
                    _copy(file, rest, output, Progress("download", path.name, 0, total), report)
                start += len(piece)
            output.flush()
            os.fsync(output.fileno())

    partial.touch()
    hub.retrying(file.repo, fetch_rest, report, lambda: partial.stat().st_size)
    try:
        read_header(partial, f"The part of {file.repo}/{file.name}")
    except ModelFileError:
        storage.delete(partial)
        raise
    storage.replace(partial, path)


def _pieces(header: Header, tensors: Sequence[Tensor]) -> list[_Piece]:
    alignment = header.number("general.alignment", 32)
    opening = b"GGUF" + struct.pack("<IQ", 3, len(tensors))
    table, data = gguf_copy.tensor_table(tensors, alignment), list[_Piece]()
    for tensor in tensors:
        start = header.data_start + tensor.offset
        data += [range(start, start + tensor.size), bytes(-tensor.size % alignment)]
    table += bytes(-(header.table_start + len(table)) % alignment)
    return [opening, range(len(opening), header.table_start), table, *data]


def _copy(file: RemoteFile, span: range, output: BinaryIO, stage: Progress, report: Report) -> None:
    left = len(span)
    with hub.stream(file, span.start, span.stop) as response:
        if response.status_code != 206:
            raise UnavailableError(f"The server gives only the whole of {file.name}.")
        for chunk in response.iter_bytes():
            left -= output.write(chunk[:left])
            report(Progress(stage.stage, stage.message, output.tell(), stage.total))
            if not left:
                return
    raise httpx2.ReadError("the file ended early")
