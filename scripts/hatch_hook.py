"""Builds the CPU kernels into a wheel, or into the checkout for an editable install."""

import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatch runs this file by its path, so its neighbours are not found by themselves.
        sys.path.insert(0, self.root)
        from scripts import kernels

        self._scratch = tempfile.TemporaryDirectory()
        folder = kernels.SOURCES if version == "editable" else Path(self._scratch.name)
        if problem := kernels.build(folder):
            self.app.display_warning(f"localspec's CPU kernels were not built, as {problem}")
        if version == "editable":
            return
        for built in folder.iterdir():
            build_data["force_include"][str(built)] = f"localspec/backend/kernels/{built.name}"
        if not problem:
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            if sys.platform == "darwin":  # Installers take only some spellings of its versions.
                system = next(iter(tags.platform_tags()))
            build_data["tag"] = f"py3-none-{system}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
