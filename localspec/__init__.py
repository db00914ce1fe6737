"""Run a language model on your laptop, faster, with self-tuning speculative decoding.

Only the names below are public, and they keep working in later releases.
"""

from localspec.api.conversation import Conversation
from localspec.api.entry import load, pull
from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.drafters.protocol import Drafter
from localspec.errors import (
    ClosedError,
    ContextError,
    GrammarError,
    LoadError,
    OptionError,
)
from localspec.events import Event, Finish, Notice, Prefill, Reasoning, Stats, Step, Text
from localspec_registry.errors import DownloadError, LocalspecError, ModelNotFoundError
from localspec_registry.progress import Progress

__version__ = "0.1.0"

__all__ = [
    "ClosedError",
    "ContextError",
    "Conversation",
    "DownloadError",
    "Drafter",
    "Event",
    "Finish",
    "GrammarError",
    "LoadError",
    "LocalspecError",
    "Model",
    "ModelNotFoundError",
    "Notice",
    "OptionError",
    "Prefill",
    "Progress",
    "Reasoning",
    "Reply",
    "Stats",
    "Step",
    "Text",
    "load",
    "pull",
]
