"""Builds the native code into a wheel, or into the checkout for an editable install."""

import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatch runs this file by its path, so its neighbours are not found by themselves.
        sys.path.insert(0, self.root)
        from scripts import chat, kernels

        self._scratch = tempfile.TemporaryDirectory()
        native = False
        for part, what in (kernels, "CPU kernels were"), (chat, "shim for tool calls was"):
            folder = part.SOURCES
            if version != "editable":
                folder = Path(self._scratch.name, folder.name)
                folder.mkdir()
            if problem := part.build(folder):
                self.app.display_warning(f"localspec's {what} not built, as {problem}")
            if version != "editable":
                native |= not problem
                for built in folder.iterdir():
                    within = f"localspec/backend/{folder.name}/{built.name}"
                    build_data["force_include"][str(built)] = within
        if native:
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            if sys.platform == "darwin":  # Installers take only some spellings of its versions.
                system = next(iter(tags.platform_tags()))
            build_data["tag"] = f"py3-none-{system}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
