"""Finds a native library that was built when localspec was installed."""

import json
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LoadError

_REMEDY = "Install localspec again; in a clone, run `python -m scripts.bootstrap`."


@dataclass(frozen=True)
class NativeLibrary:
    """One of our built libraries, as its `build.json` describes it.

    `sources` is a digest of its code. `binding` and `ggml` are the versions that it was built for.
    """

    path: Path
    sources: str
    binding: str
    ggml: str

    def failure(self, cause: object) -> LoadError:
        return LoadError(f"{self.path} does not load: {str(cause).rstrip('.')}. {_REMEDY}")


def library_in(folder: Path) -> NativeLibrary:
    try:
        record = json.loads((folder / "build.json").read_bytes())
        return NativeLibrary(folder / record.pop("library"), **record)
    except (OSError, ValueError, LookupError, TypeError):
        raise LoadError(f"localspec's library in {folder} has not been built. {_REMEDY}") from None
