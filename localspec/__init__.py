"""Run a language model on your laptop, faster, with self-tuning speculative decoding.

Only the names below are public, and they keep working in later releases.
"""

import importlib
from typing import TYPE_CHECKING

from localspec.errors import (
    ClosedError,
    ContextError,
    DistillError,
    GrammarError,
    LoadError,
    OptionError,
    ParseError,
    ServerError,
)
from localspec.events import (
    Event,
    Finish,
    InvalidToolCall,
    Logprob,
    Notice,
    Prefill,
    Reasoning,
    Stats,
    Step,
    Text,
    ToolCall,
    ToolCallPiece,
)
from localspec_registry.errors import DownloadError, LocalspecError, ModelNotFoundError
from localspec_registry.progress import Progress

# These are imported when first used, as most of them bring NumPy and llama.cpp with them.
_LATE = {
    "Conversation": "api.conversation",
    "DistilledHead": "distillation.job",
    "Drafter": "spec.proposers.protocol",
    "InstalledModel": "api.installed",
    "Model": "api.model",
    "Preset": "settings.values",
    "Reply": "api.reply",
    "connect": "api.remote.connect",
    "distill": "distillation.entry",
    "list_models": "api.installed",
    "list_presets": "api.installed",
    "load": "api.entry",
    "preset": "api.installed",
    "pull": "api.entry",
}
if TYPE_CHECKING:
    from localspec.api.conversation import Conversation
    from localspec.api.entry import load, pull
    from localspec.api.installed import InstalledModel, list_models, list_presets, preset
    from localspec.api.model import Model
    from localspec.api.remote.connect import connect
    from localspec.api.reply import Reply
    from localspec.distillation.entry import distill
    from localspec.distillation.job import DistilledHead
    from localspec.settings.values import Preset
    from localspec.spec.proposers.protocol import Drafter
else:

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'localspec' has no attribute {name!r}")
        return getattr(importlib.import_module(f"localspec.{_LATE[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_LATE})


__version__ = "0.1.0"

__all__ = [
    "ClosedError",
    "ContextError",
    "Conversation",
    "DistillError",
    "DistilledHead",
    "DownloadError",
    "Drafter",
    "Event",
    "Finish",
    "GrammarError",
    "InstalledModel",
    "InvalidToolCall",
    "LoadError",
    "LocalspecError",
    "Logprob",
    "Model",
    "ModelNotFoundError",
    "Notice",
    "OptionError",
    "ParseError",
    "Prefill",
    "Preset",
    "Progress",
    "Reasoning",
    "Reply",
    "ServerError",
    "Stats",
    "Step",
    "Text",
    "ToolCall",
    "ToolCallPiece",
    "connect",
    "distill",
    "list_models",
    "list_presets",
    "load",
    "preset",
    "pull",
]
