"""Gets a model for the chat or `run`: the server's while one runs, and otherwise their own."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import localspec
from localspec.api import internal
from localspec_registry.progress import Report, ignore
from localspec_tui import hints

# These change what a model says, so a server's other value never stands in for them.
_BINDING = ("lora", "projector")


def open_model(
    name: str,
    keywords: Mapping[str, Any],
    settings: Mapping[str, Any],
    notify: Callable[[str], object],
    progress: Report | None = None,
    defaults: Mapping[str, Any] = {},
) -> "localspec.Model":
    """`keywords` are those of `load`, over the command's own `defaults`.

    The server's flags win over the defaults and over what the keywords have from `settings`, the
    `[load]` of `settings.toml`. All others hold.
    """
    if not os.environ.get("LOCALSPEC_NO_SERVER") and internal.instances.running():
        asked = {
            key: value
            for key, value in keywords.items()
            if key in _BINDING or key not in settings or value != settings[key]
        }

        def report(step: localspec.Progress) -> None:
            if step.stage == "note":
                notify(step.message)
            else:
                (progress or ignore)(step)

        try:
            model = localspec.connect(name, progress=report, **asked)
        except localspec.ServerError as error:
            if internal.instances.running():
                notify(f"{error} This command loads its own copy of the model.")
        else:
            _tell_differences(model, {**defaults, **keywords}, keywords, notify)
            return model
    return localspec.load(name, progress=progress, **{**defaults, **keywords})


def _tell_differences(
    model: "localspec.Model",
    wanted: Mapping[str, Any],
    chosen: Mapping[str, Any],
    notify: Callable[[str], object],
) -> None:
    """Where only defaults give way, the user is told just once."""
    wire, theirs = internal.wire, internal.summary_of(model).server_keywords or {}
    ours = {key: value for key, value in wire.completed(wanted).items() if value != theirs[key]}
    message = f"The server's model is used, which has {wire.differences(theirs, ours)}."
    if ours and (ours.keys() & chosen.keys() or hints.is_new(message)):
        notify(message)
