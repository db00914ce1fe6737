"""Reads and validates image files, and decodes them to RGB pixels."""

import contextlib
import io
import os
import warnings
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from localspec.errors import OptionError

if TYPE_CHECKING:
    import PIL.Image

MOST_BYTES, MOST_PIXELS = 32 * 10**6, 64 * 10**6
# Pillow knows others too, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_NAMED = "PNG, JPEG, WebP, GIF or BMP"
# No projector uses a higher resolution. Some fail on a side that is scaled down to zero.
_LONGEST_SIDE, _SHORTEST_SIDE, _MAX_ASPECT_RATIO = 4096, 32, 32
_PNG = b"\x89PNG\r\n\x1a\n"


def read(source: object) -> bytes:
    """The bytes of an image file, given as a path or as bytes. Only its header is checked."""
    if isinstance(source, bytes):
        data, name = source, "The image"
    elif not isinstance(source, str | os.PathLike):
        raise OptionError(f"An image must be a file's path or its bytes, not {source!r:.60}.")
    elif "://" in str(source):
        raise OptionError(f"Images are never fetched. Download {source!s:.200}, and give its path.")
    else:
        data, name = _content(os.path.expanduser(source)), str(source)
    with _opened(data, name):
        return data


def is_image(source: object) -> bool:
    with contextlib.suppress(OptionError):
        return bool(read(source))
    return False


def pixels(data: bytes, scale: float = 1.0) -> tuple[int, int, bytes]:
    """The width, height and RGB bytes as a viewer shows them: upright, on a white background."""
    import PIL.Image

    with _opened(data, "The image") as stored:
        picture = _upright(stored)
        if picture.mode.startswith("I;16"):
            picture = picture.point(lambda value: value / 256)
        picture = picture.convert("RGBA")
    longest = max(1, round(scale * min(_LONGEST_SIDE, max(picture.size))))
    picture.thumbnail((longest, longest))
    least = max(_SHORTEST_SIDE, max(picture.size) // _MAX_ASPECT_RATIO)
    width, height = (max(side, least) for side in picture.size)
    sheet = PIL.Image.new("RGB", (width, height), "white")
    sheet.paste(picture, mask=picture)
    return width, height, sheet.tobytes()


def _upright(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """The picture turned by its EXIF orientation. Unreadable metadata is ignored."""
    import PIL.ExifTags
    import PIL.Image

    picture.load()
    # Pillow's own `exif_transpose` fails when it writes damaged tags back.
    turn = PIL.Image.Transpose
    turns = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 4: turn.FLIP_TOP_BOTTOM}
    turns |= {5: turn.TRANSPOSE, 6: turn.ROTATE_270, 7: turn.TRANSVERSE, 8: turn.ROTATE_90}
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return picture.transpose(turns[picture.getexif()[PIL.ExifTags.Base.Orientation]])
    return picture


def _without_metadata(data: bytes) -> bytes:
    """A PNG with only the chunks that change its pixels. Any other file stays as it is.

    A viewer skips an optional chunk that is damaged or large, for which Pillow refuses the file.
    """
    if not data.startswith(_PNG):
        return data
    kept, at = bytearray(_PNG), len(_PNG)
    while at < len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        kind, is_sound = chunk[4:8], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if not kind[:1].islower() or (kind in (b"tRNS", b"eXIf") and is_sound):
            kept += chunk
        at += len(chunk)
    return bytes(kept)


def _content(path: str) -> bytes:
    # A pipe or a device might never end.
    if not os.path.isfile(path):
        raise OptionError(f"There is no image file {path:.200}. Check the path.")
    try:
        with open(path, "rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check it.") from error


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator["PIL.Image.Image"]:
    import PIL.Image  # Importing it at the top would slow the start of every command.

    if len(data) > MOST_BYTES:
        raise OptionError(f"{name} is over {MOST_BYTES // 10**6} MB. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(_without_metadata(data)), formats=_FORMATS)
        with picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
    except PIL.UnidentifiedImageError as error:
        raise OptionError(f"{name} is not a {_NAMED} file. Save it as one of those.") from error
    except PIL.Image.DecompressionBombError as error:
        most = MOST_PIXELS // 10**6
        raise OptionError(f"{name} has over {most} million pixels. Scale it down.") from error
    except Exception as error:  # Pillow meets damage with errors of many kinds.
        raise OptionError(f"{name} is damaged ({error!s:.100}). Save it again.") from error
