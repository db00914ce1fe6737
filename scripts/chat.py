"""Builds the library of chat templates and parsers: llama.cpp's own code, and our shim.

Standard library only.
"""

from collections.abc import Sequence
from pathlib import Path

from scripts import vendored
from scripts.kernels import SOURCES
from scripts.toolchain import Toolchain, Unit

FOLDERS = ("chat",)
_FLAGS = ("-std=c++17", "-O1")
# The files of llama.cpp's `common` folder. Those of a group can be compiled as one, in this order.
_GROUPS = (
    "jinja/value jinja/caps jinja/lexer jinja/parser jinja/runtime jinja/string peg-parser "
    "json-schema-to-grammar json-schema trie unicode chat-tts-norm",
    "chat chat-auto-parser-* chat-diff-analyzer chat-peg-parser parsers/*",
    "json",
)


def link(toolchain: Toolchain, library: Path, flags: Sequence[str]) -> None:
    folder = vendored.folder()
    groups = [
        [path for name in group.split() for path in sorted(folder.glob(f"{name}.cpp"))]
        for group in _GROUPS
    ]
    objects = vendored.objects(toolchain, [Unit(group, _FLAGS) for group in groups])
    own = Unit(sorted(SOURCES.glob("chat/*.cpp")), [*_FLAGS, "-isystem", str(folder), *flags])
    toolchain.link_library([own, *objects], flags, library)
