"""The function `distill`. Its heavy imports wait until it is called."""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from localspec.errors import DistillError, OptionError
from localspec.options import LoadOptions, declared, load_options, refuse_unknown
from localspec.text.input.messages import IMAGE, Message, Prompt, messages_of
from localspec_registry import library
from localspec_registry.library import ModelName
from localspec_registry.pairing import distilled
from localspec_registry.progress import Progress, ignore

if TYPE_CHECKING:
    from localspec.distillation.job import DistilledHead

DEFAULT_MINUTES, DEFAULT_DISK = 120, 8000
_KEYWORDS = ("minutes", "prompts", "chats", "disk", "progress")
_LEAST_DISK, _MOST_MINUTES = 10, 500_000


def distill(
    model: ModelName,
    minutes: float = DEFAULT_MINUTES,
    *,
    prompts: Sequence[Prompt] = (),
    chats: Sequence[Prompt] = (),
    disk: int = DEFAULT_DISK,
    progress: Callable[[Progress], object] | None = None,
    **options: Unpack[LoadOptions],
) -> "DistilledHead":
    """Trains a draft head for a model, times it, and adds it to the library.

    `minutes` includes all earlier work on these weights. The model also answers `prompts` and
    `chats`, which the head's record counts apart. The hidden states take up to `disk` megabytes.
    An exception that `progress` raises stops the work, and the next call resumes it.
    """
    refuse_unknown(options, [*_KEYWORDS, *declared(LoadOptions)])
    checked = load_options(options)
    if not (_is_number(minutes) and 0 < minutes <= _MOST_MINUTES):
        raise OptionError(
            f"minutes must be above 0 and at most {_MOST_MINUTES}, not {minutes!r:.60}."
        )
    if not (_is_number(disk) and disk >= _LEAST_DISK):
        raise OptionError(f"disk must be {_LEAST_DISK} megabytes or more, not {disk!r:.60}.")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function or None, not {progress!r:.60}.")
    if checked["rpc"]:
        raise OptionError("A head cannot run beside a worker. Leave out rpc.")
    if checked["lora"]:
        raise OptionError("A head is for a file's own weights. Merge the lora, or leave it out.")
    own = _texts_of("prompts", prompts), _texts_of("chats", chats)
    if reason := distilled.obstacle(target := library.resolve(model)):
        raise DistillError(f"No head can be made for {target.name}: {reason}.")
    if not importlib.util.find_spec("torch"):
        raise DistillError(_install_advice())

    from localspec.distillation.job import Distillation

    job = Distillation(target, 60 * minutes, int(disk * 1e6), checked, progress or ignore)
    return job.run(*own)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _texts_of(name: str, given: object) -> list[list[Message]]:
    """An image has no hidden states for a head, so only the text is kept."""
    if not isinstance(given, list | tuple):
        raise OptionError(f"{name} must be a list of texts or of lists of messages.")
    return [
        [replace(m, content=m.content.replace(IMAGE, ""), images=()) for m in messages_of(p, None)]
        for p in given
    ]


def _install_advice() -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return (
        f"Distilling needs PyTorch. Install it with: {python} -m pip install torch\n"
        "For an NVIDIA GPU on Windows, take the command from pytorch.org instead."
    )
