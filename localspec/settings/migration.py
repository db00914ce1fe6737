"""Opens a `settings.toml` that is not UTF-8, which versions 1 and 2 of the file allowed."""

from pathlib import Path

from localspec.errors import OptionError
from localspec.text import files

_ALLOWED = [
    "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252", "cp1253",
    "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5hkscs",
]  # fmt: skip
# A few accents do not tell these from Windows-1252, which is what such a file means when in doubt.
_WEIGHTS: dict[str | None, float] = {"Windows-1250": 0.6, "Windows-1254": 0.6}


def stored_text(path: Path, notify: files.Notify) -> str:
    import chardet

    files.require_within(
        data := files.read_bytes(path, files.MAX_BYTES), str(path), files.MAX_BYTES
    )
    fits = chardet.detect_all(
        data, ignore_threshold=True, include_encodings=_ALLOWED, prefer_superset=True
    )
    best = max(fits, key=lambda fit: fit["confidence"] * _WEIGHTS.get(fit["encoding"], 1))
    encoding = best["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not text in a known encoding. Save it as UTF-8.") from error
    if notify and encoding.lower() != "utf-8":
        notify(f"{path} was read as {encoding}. If that is wrong, save it as UTF-8.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
