"""Runs a command on llama.cpp's Vulkan back end, with Mesa's lavapipe in the place of a GPU.

The tools and the build are cached. Standard library only.
"""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from scripts import llama, source

PACKAGES = (
    "libvulkan-headers=1.4.341",
    "libvulkan-loader=1.4.341",
    "mesa-lavapipe=26.2.3",
    "shaderc=2026.3",
    "spirv-headers=1.4.350",
)
# Only results are tested, so the build is made as short as can be.
FLAGS = ("-DCMAKE_CXX_FLAGS_RELEASE=-O0", "-DCMAKE_C_FLAGS_RELEASE=-O1", "-DGGML_NATIVE=off")
# Leaves out the shaders that need optional extensions, and optimises none: lavapipe does that.
_GLSLC = """#!/bin/sh
for argument; do
    shift
    case "$argument" in
        */feature-tests/*) sed -n 's/^#extension */extension not supported: /p' "$argument" >&2
            exit 1 ;;
        -O) ;;
        *) set -- "$@" "$argument" ;;
    esac
done
exec {glslc} "$@"
"""


def tools() -> Path:
    prefix = source.cache_folder() / f"lavapipe-{llama.digest(*PACKAGES, _GLSLC)}"
    wrapper = prefix / "bin/quick-glslc"
    if wrapper.exists():
        return prefix
    if not shutil.which("micromamba"):
        sys.exit(
            "Vulkan's tools and lavapipe come from conda-forge. Install micromamba, and put it on "
            "the PATH. With a real GPU, `make test-gpu` needs none of them."
        )
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "-c", "conda-forge")
    llama.run(["micromamba", "create", "--yes", "--quiet", "-p", prefix, *channel, *PACKAGES])
    wrapper.write_text(_GLSLC.format(glslc=shlex.quote(str(prefix / "bin/glslc"))), "utf-8")
    wrapper.chmod(0o755)
    return prefix


def flags(prefix: Path) -> list[str]:
    glslc = prefix / "bin/quick-glslc"
    return [*FLAGS, f"-DCMAKE_PREFIX_PATH={prefix}", f"-DVulkan_GLSLC_EXECUTABLE={glslc}"]


def libraries(prefix: Path) -> Path:
    key = llama.digest(source.binding_version(), *flags(prefix))
    folder = source.cache_folder() / f"vulkan-{key}"
    if not (folder / "done").exists():
        print(
            "Compiling llama.cpp with Vulkan. This takes some minutes, once.",
            flush=True,
        )
        llama.build(llama.source(), folder, "vulkan", "llama", flags(prefix))
        (folder / "done").touch()
    return folder / "bin"


def main() -> None:
    if platform.system() != "Linux" or len(sys.argv) < 2:
        sys.exit("Usage, on Linux: python -m scripts.lavapipe COMMAND...")
    prefix = tools()
    settings = {
        "LLAMA_CPP_LIB_PATH": str(libraries(prefix)),
        "VK_DRIVER_FILES": str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        # ggml passes over a device that is a CPU, unless it is named.
        "GGML_VK_VISIBLE_DEVICES": "0",
        # Compiling a shader takes lavapipe far longer than running it on a tiny model.
        "MESA_SHADER_CACHE_DIR": str(prefix / "shaders"),
    }
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | settings)


if __name__ == "__main__":
    main()
