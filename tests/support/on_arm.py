"""Decodes with and without a draft, and writes what happened. It is run by an emulated Python.

The arguments are the file to write, and then pairs of a target and its draft.
"""

import json
import platform
import sys
from pathlib import Path

import numpy as np

import localspec
from localspec.api.model import engine_of
from localspec.backend import kernels
from tests.support.planning import eager
from tests.support.sequences import target_sequence

PROMPT, TOKENS = "Once upon a time", 24
SAMPLINGS = ({"temperature": 0}, {"seed": 4})


def logits_of(model):
    tokens = model.tokenize(PROMPT)
    return np.array(target_sequence(model).feed(tokens, len(tokens)))


def decoded(target, draft):
    with localspec.load(target, draft, threads=2, context=256) as model:
        eager(model)
        found = {"served": engine_of(model).kernel_share, "logits": logits_of(model).tolist()}
        found["replies"] = []
        for sampling in SAMPLINGS:
            options = {"max_tokens": TOKENS} | sampling
            (plain := model.complete(PROMPT, speculation="off", **options)).text()
            (drafted := model.complete(PROMPT, **options)).text()
            counts = drafted.stats.accepted, drafted.stats.drafted
            found["replies"].append([plain.tokens, drafted.tokens, *counts])
    return found


if __name__ == "__main__":
    result, *files = sys.argv[1:]
    models = [decoded(*pair) for pair in zip(files[::2], files[1::2], strict=True)]
    found = {"machine": platform.machine(), "kernels": kernels.start().name, "models": models}
    Path(result).write_text(json.dumps(found), "utf-8")
