"""Machines whose memory a test decides, for contexts that grow."""

import dataclasses

from localspec.api.model import engine_of
from localspec.backend.ffi import devices
from localspec.backend.rpc import client
from localspec.loading import growth, hardware
from localspec.loading.load_plan import LoadPlan
from localspec.loading.placement.search import KEPT_FREE
from localspec.options import load_options


def size_of(model):
    return engine_of(model).target.size


def planned(path, draft=None, **options):
    return LoadPlan.of(path, draft, load_options(options)).placed().placement


def least_memory(model, tokens):
    engine = engine_of(model)
    return engine._growth.planner._least_main_memory(engine.plan, tokens)


def limit_main_memory(monkeypatch, model, total):
    """From now on just so much is there for the model, which already holds a part of it."""
    engine = engine_of(model)

    def available():
        mapped = growth.mapped_bytes(engine.plan)
        return total - engine.plan.placement.host + mapped + KEPT_FREE

    monkeypatch.setattr(hardware, "available_memory", available)


def limit_devices(monkeypatch, free):
    """Every worker and GPU has just so much free, beside the usual reserve."""
    connect, gpus = client.connect, devices.gpus

    def limited(found):
        return [dataclasses.replace(device, free=free + (1 << 30)) for device in found]

    monkeypatch.setattr(client, "connect", lambda *given: limited(connect(*given)))
    monkeypatch.setattr(devices, "gpus", lambda: limited(gpus()))
