"""The stages that compile."""

import os
import sys

from benchmarks.gpu.workplace import Workplace
from scripts import llama, native, toolchain


def run(place: Workplace, what: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # None of this is for the report.
    if what == "kernels":
        if "chat" in native.stale():
            native.build("chat", native.PACKAGE / "chat", toolchain.find())
        native.build("kernels", place.folder, toolchain.find())
        return
    if place.built if what == "libraries" else place.server:
        return
    flags = ["-DGGML_NATIVE=on", *place.cmake_flags]  # It has code for the card at hand alone.
    target = "llama" if what == "libraries" else "llama-server"
    llama.build(place.folder / "source", place.folder / "llama", place.backend, target, flags)
