"""The terminal package's one door into the library, beside the public names.

Nothing here is public. Importing it loads neither NumPy nor llama.cpp, so that `--help` and the
chat's first screen are quick. The modules that do load them are imported when they are first used.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from localspec.text import files as files
from localspec.text import jsonl as jsonl
from localspec.text.documents.document import Document as Document
from localspec.text.input import images as images
from localspec.text.input.messages import messages_of as messages_of
from localspec_registry.errors import LocalspecError

# The label of a prompt with text that the chat's history does not hold yet.
UNSENT = "unsent"
LAZY_MODULES = {
    "attached_files": "localspec.api.attached_files",
    "documents": "localspec.text.documents.reader",
    "folders": "localspec.text.documents.folders",
    "instances": "localspec.api.remote.instances",
    "wire": "localspec.api.remote.wire",
    "model_details": "localspec.api.model_details",
    "plan_report": "localspec.api.plan_report",
    "kernels": "localspec.backend.kernels",
    "devices": "localspec.backend.ffi.devices",
    "native": "localspec.backend.ffi.native",
    "quantise": "localspec.backend.model.quantise",
    "rpc_server": "localspec.backend.rpc.server",
    "worker_keys": "localspec.backend.rpc.worker_keys",
    "disk_cache": "localspec.engine.cache.disk",
    "capacity": "localspec.loading.capacity",
    "diagnosis": "localspec.loading.diagnosis",
    "extra_files": "localspec.loading.extra_files",
    "hardware": "localspec.loading.hardware",
}
if TYPE_CHECKING:
    import localspec.backend.rpc.server
    import localspec.engine.cache.disk
    from localspec.api import attached_files as attached_files
    from localspec.api import model_details as model_details
    from localspec.api import plan_report as plan_report
    from localspec.api.model import Model, ModelSummary
    from localspec.api.remote import instances as instances
    from localspec.api.remote import wire as wire
    from localspec.api.reply import Reply
    from localspec.backend import kernels as kernels
    from localspec.backend.ffi import devices as devices
    from localspec.backend.ffi import native as native
    from localspec.backend.model import quantise as quantise
    from localspec.backend.rpc import worker_keys as worker_keys
    from localspec.loading import capacity as capacity
    from localspec.loading import diagnosis as diagnosis
    from localspec.loading import extra_files as extra_files
    from localspec.loading import hardware as hardware
    from localspec.text.documents import folders as folders
    from localspec.text.documents import reader
    from localspec.text.input.messages import Prompt

    documents = reader
    disk_cache, rpc_server = localspec.engine.cache.disk, localspec.backend.rpc.server
else:

    def __getattr__(name):
        if name not in LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(LAZY_MODULES[name])


def chat(model: "Model", messages: "Prompt", label: str | None, **options: Any) -> "Reply":
    """`Model.chat`, cached under `label`. With None, the prompt is never written to disk."""
    return model._chat(*model._checked(messages, None, options), label)


def prefill(model: "Model", messages: "Prompt", label: str | None = "", **options: Any) -> "Reply":
    """A reply of no tokens, which leaves the prompt in the KV cache for a later request."""
    return model._chat(*model._checked(messages, None, options), label, prefill_only=True)


def summary_of(model: "Model") -> "ModelSummary":
    return model._summary()


def has_lost_server(model: "Model") -> bool:
    from localspec.api.remote.model import ConnectedModel

    return isinstance(model, ConnectedModel) and model.connection.lost


def grow_context(model: "Model", tokens: int) -> None:
    """Grows an automatic context to this size, or as near to it as it can."""
    model._open().reserve(tokens)


def discard_prompts(model: "Model", label: str | None) -> None:
    """Drops the model's cached prompts that have this label, or with None all those in memory."""
    with contextlib.suppress(LocalspecError):  # A closed model or an embedding model has none.
        model._discard(label)
