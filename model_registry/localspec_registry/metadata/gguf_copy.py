"""Writes a GGUF file from the keys and tensors of others, byte for byte, whatever their types."""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from localspec_registry.errors import ModelFileError
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.header import Tensor, read_header
from localspec_registry.progress import Progress, Report

_ALIGNMENT, _CHUNK = 32, 16 << 20


def stored_keys(path: Path) -> dict[str, bytes]:
    """Each key's entry as the file stores it, except those about the layout of that very file."""
    spans = read_header(path).key_spans
    with path.open("rb") as file:
        stored = file.read(max((span.stop for span in spans.values()), default=0))
    return {
        key: stored[span.start : span.stop]
        for key, span in spans.items()
        if not key.startswith("split.") and key != "general.alignment"
    }


def tensor_table(tensors: Sequence[Tensor], alignment: int) -> bytes:
    """The header's list of these tensors, if their data follow one another."""
    table, offset = b"", 0
    for tensor in tensors:
        name, shape = tensor.name.encode(), tensor.shape
        layout = f"<Q{len(name)}sI{len(shape)}QIQ"
        table += struct.pack(layout, len(name), name, len(shape), *shape, tensor.kind, offset)
        offset += tensor.size + -tensor.size % alignment
    return table


def write(
    path: Path,
    keys: Mapping[str, bytes],
    source: Path,
    title: str,
    report: Report,
    keeps: Callable[[str], bool] = lambda name: True,
) -> None:
    """Writes `stored_keys`, and the tensors that it `keeps` of all the parts of `source`."""
    kept = [
        (part, header.data_start, tensor)
        for part, header in zip(modelfile.parts(source), modelfile.headers_of(source), strict=True)
        for tensor in header.tensors
        if keeps(tensor.name)
    ]
    tensors = [tensor for *_, tensor in kept]
    total, done = sum(tensor.size for tensor in tensors), 0
    with path.open("wb") as output:
        output.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        output.writelines([*keys.values(), tensor_table(tensors, _ALIGNMENT)])
        for part, data_start, tensor in kept:
            output.write(bytes(-output.tell() % _ALIGNMENT))
            with part.open("rb") as file:
                file.seek(data_start + tensor.offset)
                for start in range(0, tensor.size, _CHUNK):
                    wanted = min(_CHUNK, tensor.size - start)
                    if output.write(file.read(wanted)) != wanted:
                        raise ModelFileError(f"{part} has changed while it was read. Try again.")
                    done += wanted
                    report(Progress("convert", title, done, total))
        output.write(bytes(-output.tell() % _ALIGNMENT))
        output.flush()
        os.fsync(output.fileno())
