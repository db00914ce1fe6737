"""The memory that placement expects a model to need, against the buffers that llama.cpp makes."""

import argparse
import re

import localspec
from localspec.api.model import engine_of
from localspec.backend.ffi import native
from localspec.engine.core import EngineCore
from localspec.interrupt import Interrupt
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.options import load_options

_BUFFER = re.compile(r"(?:model|KV|RS|compute|output) buffer size = +([\d.]+) MiB")


def load_measured(target, draft=None, **options) -> tuple[localspec.Model, float]:
    """The model on the CPU, and the bytes of its buffers."""
    options = load_options({"gpu_layers": 0, "draft_gpu_layers": 0} | options)
    survey = LoadPlan.of(target, draft, options)
    with native.logged() as log:
        model = localspec.Model(EngineCore(open_models(survey, Interrupt()), options, ()))
    buffers = _BUFFER.findall("".join(log))
    return model, sum(map(float, buffers)) * 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    for name in parser.parse_args().models:
        model, actual = load_measured(name)
        with model:
            estimate = engine_of(model).plan.target.memory_request.footprint.total
        print(
            f"{name}: {estimate / 1e6:.0f} MB of {actual / 1e6:.0f}, {estimate / actual - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
