import contextlib
import io
import os
import random
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from localspec import OptionError
from localspec.text.input import images
from localspec_registry.storage import extend
from tests.support.systems import WINDOWS
from tests.support.vision import picture

# Dark on the left, and white on the right.
SHOWN = np.repeat([[[64] * 3] * 32 + [[255] * 3] * 32], 40, axis=0).astype(np.uint8)
# Orientation 6, and a resolution that is text.
MISTYPED = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc", 0)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_chunk(png, kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    chunk = len(content).to_bytes(4) + kind + content + checksum.to_bytes(4)
    return png[:33] + chunk + png[33:]


def as_users_save_it():
    plain, turned = PIL.Image.fromarray(SHOWN), PIL.Image.Exif()
    turned[0x0112] = 6
    clear = np.dstack([SHOWN * (SHOWN < 255), 255 * (SHOWN[..., 0] < 255)]).astype(np.uint8)
    png, large = saved(plain, "PNG"), zlib.compress(bytes(2_000_000))
    return {
        **{kind: saved(plain, kind) for kind in ("PNG", "JPEG", "GIF", "BMP")},
        "WebP": saved(plain, "WEBP", lossless=True),
        "by a phone held upright": saved(plain.rotate(90, expand=True), "JPEG", exif=turned),
        **{
            f"{kind} with text for EXIF": saved(plain, kind, exif=b"edited on a phone")
            for kind in ("PNG", "JPEG")
        },
        "WebP with text for EXIF": saved(plain, "WEBP", lossless=True, exif=b"edited on a phone"),
        "with EXIF that is cut": saved(plain, "PNG", exif=turned.tobytes()[:12]),
        "with a tag of the wrong type": saved(plain.rotate(90, expand=True), "PNG", exif=MISTYPED),
        "with a long editing history": with_chunk(png, b"zTXt", b"History\0\0" + large),
        "with a large colour profile": with_chunk(png, b"iCCP", b"Print\0\0" + large),
        "with an edited comment": with_chunk(png, b"tEXt", b"Comment\0Hi", checksum=0),
        "with edited EXIF": with_chunk(png, b"eXIf", b"II*\0", checksum=0),
        "with a resolution that is cut": with_chunk(png, b"pHYs", b"\0"),
        "with bytes after its end": png + b"Edited on a phone",
        "with a transparent colour": saved(
            PIL.Image.fromarray(SHOWN * (SHOWN < 255)), "PNG", transparency=(0, 0, 0)
        ),
        "for print": saved(plain.convert("CMYK"), "JPEG"),
        "transparent": saved(PIL.Image.fromarray(clear), "PNG"),
        "16 bits": saved(PIL.Image.fromarray(SHOWN[..., 0].astype(np.uint16) * 257), "PNG"),
        "animated": saved(plain, "GIF", save_all=True, append_images=[plain.rotate(180)]),
    }


@pytest.mark.parametrize("way", as_users_save_it())
def test_a_file_gives_the_pixels_that_a_viewer_shows(way):
    width, height, rgb = images.pixels(images.read(as_users_save_it()[way]))
    assert (width, height) == (64, 40)
    assert np.abs(np.frombuffer(rgb, np.uint8) - SHOWN.ravel().astype(int)).max() <= 3


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(PIL.Image.open(io.BytesIO(picture(0))), "PNG", exif=exif)
    shown = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert images.pixels(data) == (*shown.size, shown.tobytes())


@pytest.mark.parametrize(
    ("size", "given"), [((1, 1), (32, 32)), ((1, 9000), (128, 4096)), ((8192, 300), (4096, 150))]
)
def test_a_projector_gets_no_extreme_size(size, given):
    assert images.pixels(saved(PIL.Image.new("L", size), "PNG"))[:2] == given


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + picture(0)[24:29]
    return picture(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture(0)[33:]


def test_what_is_no_usable_image_is_named(tmp_path):
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe")
    (tmp_path / "notes.png").write_text("Some notes.")
    (tmp_path / "huge.png").touch()
    extend(tmp_path / "huge.png", 10**10)
    for source, told in [
        (tmp_path / "notes.png", r"notes\.png is not a PNG"),
        (tmp_path / "huge.png", r"huge\.png is over 32 MB"),
        (tmp_path / "pipe", "no image file"),
        (tmp_path, "no image file"),
        ("a\0b", "no image file"),
        ("https://example.invalid/a.png", "never fetched"),
        (b"", "not a PNG"),
        (picture(0, kind="TIFF"), "not a PNG"),
        (claiming(9000, 9000), "64 million pixels"),
        (claiming(2**31 - 1, 2**31 - 1), "64 million pixels"),
    ]:
        with pytest.raises(OptionError, match=told):
            images.read(source)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_gives_pixels_or_an_error(kind):
    chance, whole = random.Random(0), picture(0, (16, 16), kind)
    for _ in range(40):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(40, len(whole))])])
        data[chance.randrange(min(len(data), 200))] = chance.randrange(256)
        with contextlib.suppress(OptionError):
            width, height, rgb = images.pixels(bytes(data), 0.1)
            assert len(rgb) == 3 * width * height
