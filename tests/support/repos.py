"""Shorthands for the tests that pull from the hub on loopback."""

import numpy as np

import localspec
from localspec_registry import library
from localspec_registry.library import catalog
from tests.support import tiny

TARGET, DRAFT = catalog.find("qwen3:8b")[0], catalog.find("qwen3:0.6b-q4_0")[0]
LINK = "https://huggingface.co/a/b/blob/main/"


def installed():
    return [model.name for model in library.scan().models]


def pulled(name):
    return localspec.pull(name, draft=False).target


def holds(model, hub, file):
    return model.path.read_bytes() == hub.repos["a/b"][file]


def projector(path, width=64):
    keys, tensors = {"vision.projection_dim": width}, {"mm.weight": np.ones((4, 4), "f4")}
    path.parent.mkdir(parents=True, exist_ok=True)
    return tiny.write(path, "clip", keys, tensors, tiny.vocabulary())
