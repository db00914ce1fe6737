"""Builds localspec's native libraries, each with a record of what it is for. Standard library only.

`python -m scripts.native` builds those in the checkout that are out of date.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from scripts import chat, kernels, source, toolchain, vendored
from scripts.source import ROOT, BuildError
from scripts.toolchain import Toolchain

PACKAGE = ROOT / "localspec/backend"
LIBRARIES = {"kernels": kernels, "chat": chat}
RECORD = "build.json"


def sources_digest(name: str) -> str:
    scripts = [ROOT / f"scripts/{each}.py" for each in (name, "toolchain", "vendored")]
    own = [kernels.SOURCES / "exported.h"]
    for folder in LIBRARIES[name].FOLDERS:
        found = kernels.SOURCES.glob(f"{folder}/**/*")
        own += [path for path in found if path.suffix in (".cpp", ".h")]
    texts = (path.read_text("utf-8") for path in [*scripts, *sorted(own)])
    return source.digest(source.requirement(), *texts)


def stale(package: Path = PACKAGE) -> list[str]:
    """The libraries that are missing, or are of other sources."""
    return [name for name in LIBRARIES if not _is_current(name, package / name)]


def build(name: str, folder: Path, compiler: Toolchain, flags: Sequence[str] = ()) -> Path:
    """Writes a library and its record, and gives the library. Raises `BuildError`."""
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / compiler.library_name(name)
    LIBRARIES[name].link(compiler, library, flags)
    record = {
        "library": library.name,
        "sources": sources_digest(name),
        "binding": source.binding_version(),
        "ggml": vendored.ggml_version(),
    }
    (folder / RECORD).write_text(json.dumps(record), "utf-8")
    return library


def _is_current(name: str, folder: Path) -> bool:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return bool(record["sources"] == sources_digest(name)) and (
            Path(folder, record["library"]).exists()
        )
    except (OSError, ValueError, LookupError):
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, help="build anew here, with warnings as errors")
    parser.add_argument("--sanitize", action="store_true", help="only the kernels, with sanitizers")
    arguments = parser.parse_args()
    names, flags = stale(), []
    if arguments.into:
        names, flags = list(LIBRARIES), list(toolchain.STRICT)
    if arguments.sanitize:
        names, flags = ["kernels"], [*flags, *kernels.SANITIZERS]
    try:
        for name in names:
            build(name, (arguments.into or PACKAGE).resolve() / name, toolchain.find(), flags)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
