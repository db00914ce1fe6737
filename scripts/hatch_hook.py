"""Builds the native libraries into a wheel, or into the checkout for an editable install."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

# Hatch runs this file by its path, so its neighbours are not found by themselves.
sys.path.insert(0, str(Path(__file__).parent.parent))

from scripts import native, source, toolchain, vendored


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that Hatch calls around a build."""

    def dependencies(self) -> list[str]:
        return [source.requirement("ziglang")] if toolchain.needs_zig() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        package = native.PACKAGE if version == "editable" else Path(self._scratch.name)
        try:
            for name in native.stale(package):
                native.build(name, package / name, toolchain.find())
        except source.BuildError as error:
            self.app.abort(str(error))
        if version == "editable":
            return
        (package / "LICENSES.txt").write_text(vendored.licences(), "utf-8")
        for built in filter(Path.is_file, package.rglob("*")):
            within = f"localspec/backend/{built.relative_to(package).as_posix()}"
            build_data["force_include"][str(built)] = within
        build_data["tag"], build_data["pure_python"] = f"py3-none-{_platform_tag()}", False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _platform_tag() -> str:
    if sys.platform != "darwin":
        return sysconfig.get_platform().replace("-", "_").replace(".", "_")
    # Installers take only some spellings of macOS's versions.
    oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET")
    return next(iter(tags.mac_platforms((int(oldest.split(".")[0]), 0) if oldest else None)))
