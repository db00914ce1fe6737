"""The stage that says what was measured on."""

import platform
import sys

import psutil

from benchmarks.gpu import internals
from benchmarks.gpu.workplace import Workplace
from scripts import source


def run(place: Workplace) -> None:
    gpus = internals.gpus()
    print("## The machine\n")
    for gpu in gpus:
        print(f"- {gpu.name}: {gpu.description}, {gpu.free >> 20} of {gpu.total >> 20} MiB free")
    print(f"- {internals.cpu().description}, {psutil.cpu_count()} threads")
    print(f"- Python {platform.python_version()}, llama-cpp-python {source.binding_version()}")
    if place.backend != "cpu" and not gpus:
        sys.exit(f"llama.cpp's {place.backend} back end sees no GPU. Check the driver.")
