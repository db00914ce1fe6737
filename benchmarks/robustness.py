"""Speculation when sampling and with a useless draft, against plain decoding and its own noise."""

import argparse
import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import BUILT_IN, read_prompts
from localspec.bench.race import InProcess, run_race
from localspec.bench.summary import CONTROL, OURS, PLAIN, decoding, ratio, whole_request


def spoil(draft: Path, folder: str) -> Path:
    """A copy of the draft with its embeddings shuffled: as costly as before, and never right."""
    copy = Path(shutil.copy(draft, folder))
    tensors = gguf.GGUFReader(copy, "r+").tensors
    rows = next(tensor.data for tensor in tensors if tensor.name == "token_embd.weight")
    rows[:] = rows[np.random.default_rng(0).permutation(len(rows))]
    rows.flush()
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--every", type=int, default=1, help="use every n-th prompt")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(localspec.load(arguments.model))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shuffled = spoil(engine_of(model).plan.drafts[0].model.path, folder)
        spoiled = stack.enter_context(localspec.load(arguments.model, shuffled))
        plain = InProcess(PLAIN, model, {"temperature": 0, "speculation": "off"})
        others = [
            dataclasses.replace(plain, name=CONTROL),
            InProcess("useless draft", spoiled, {"temperature": 0}),
            InProcess(OURS, model, {"temperature": 0}),
            InProcess("sampled", model, {"seed": 1}),
        ]
        prompts = read_prompts(arguments.prompts)[:: arguments.every]
        trials = run_race([plain, *others], prompts, 96)
    for other in others:
        ratios = (ratio(trials, other.name, PLAIN, speed) for speed in (decoding, whole_request))
        print("{} over plain: decoding {}, whole request {}".format(other.name, *ratios))


if __name__ == "__main__":
    main()
