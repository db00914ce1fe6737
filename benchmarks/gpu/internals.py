"""All that the check needs of localspec beyond its public interface."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import localspec
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.options import request_options
from localspec_registry.library import index
from tests.support.slots import bare_slot

gpus = devices.gpus


def install(path: Path) -> None:
    """Makes it a candidate for `draft="auto"`."""
    index.add(path.stem.lower(), path, "imported")


def contexts(model: localspec.Model) -> list[LlamaContext]:
    """The target's, and then the draft's."""
    engine = engine_of(model)
    return [engine.target, *(draft.context for draft in engine.drafts)]


def slots(model: localspec.Model) -> list:
    return [bare_slot(context) for context in contexts(model)]


def warm_up(model: localspec.Model) -> None:
    """A GPU prepares each kernel at its first use, and has one for each small number of rows."""
    for slot in slots(model):
        for rows in (*range(1, 10), 16, 32):
            slot.feed(list(range(rows)), rows)
            slot.truncate(0)


def places(model: localspec.Model) -> list[str]:
    plan = engine_of(model).plan
    return [member.where for member in (plan.target, *plan.drafts)]


def target_share(model: localspec.Model) -> int:
    """The target's layers on a GPU."""
    return engine_of(model).plan.target.offload.layers


def notes(model: localspec.Model) -> list[str]:
    return list(engine_of(model).plan.notes)


def reply_to(model: localspec.Model, tokens: list[int], **options: object) -> localspec.Reply:
    """Continues these very tokens, remembering no earlier text."""
    engine = engine_of(model)
    engine.forget()
    prompt = dataclasses.replace(engine.prompts.raw("-"), tokens=tokens)
    return model._reply(prompt, request_options(options))


def skipped(model: localspec.Model) -> int:
    """The tokens of the one text that the draft has not read, and so has no positions for."""
    return sum(follower.skipped() for follower in engine_of(model).drafts[0].followers)


@contextlib.contextmanager
def after_passes(edit: Callable[[LlamaContext, list[int], object], None]) -> Iterator[None]:
    """For models that are loaded meanwhile, `edit` gets each text's positions and outputs."""
    run = LlamaContext.run

    def edited(context, parts):
        starts = [len(part.slot.tokens) for part in parts]
        results = run(context, parts)
        for part, start, outputs in zip(parts, starts, results, strict=True):
            at = [start] if part.parents else list(range(start, start + len(part.tokens)))
            for parent in part.parents[1:]:
                at.append(at[parent] + 1)
            edit(context, at[len(at) - len(outputs) :], outputs)
        return results

    with mock.patch.object(LlamaContext, "run", edited):
        yield


def overwrite(outputs, index: int, ids: np.ndarray, logits: np.ndarray) -> None:
    """In a whole row, or in the best few of one that is still on its device."""
    row = outputs[index]
    if isinstance(row, np.ndarray):
        row[ids] = logits
        return
    count = min(len(ids), len(row.ids))
    row.ids[:count], row.logits[:count] = ids[:count], logits[:count]

    def whole() -> np.ndarray:
        fetched = row.whole()
        fetched[ids] = logits
        return fetched

    # The context uses the same object for every pass.
    outputs[index] = dataclasses.replace(row, whole=whole)


@contextlib.contextmanager
def allocated(device: Device, size: int) -> Iterator[None]:
    """Holds so many bytes of the device's memory."""
    address = ctypes.c_void_p
    kind = native.ggml("ggml_backend_dev_buffer_type", address, address)(device.handle)
    allocate = native.ggml("ggml_backend_buft_alloc_buffer", address, address, ctypes.c_size_t)
    if not (buffer := allocate(kind, size)):
        raise MemoryError(f"{device.name} refuses {size >> 20} MiB.")
    try:
        # A driver may count only the pages that have been written.
        native.ggml("ggml_backend_buffer_clear", None, address, ctypes.c_uint8)(buffer, 1)
        yield
    finally:
        native.ggml("ggml_backend_buffer_free", None, address)(buffer)
