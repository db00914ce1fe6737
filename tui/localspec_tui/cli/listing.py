"""`localspec list`: shows the installed models and heads."""

from pathlib import Path
from typing import Any

from localspec_registry import library, pairing
from localspec_registry.errors import ModelFileError
from localspec_registry.library import Library, LocalModel, projectors
from localspec_registry.metadata import model_arch, modelfile
from localspec_registry.metadata.heads import incompatibility
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.pairing import distilled
from localspec_registry.progress import size_text
from localspec_tui.cli.output import print_json, print_table, tell
from localspec_tui.cli.parameters import AsJson

Archs = dict[Path, ModelArch | ModelFileError]


def list_models(as_json: AsJson = False) -> None:
    """Show the models and draft heads on this machine."""
    installed = library.scan()
    models, heads = installed.models + installed.embedders, installed.heads
    paths = [model.path for model in models + heads]
    archs = dict(zip(paths, model_arch.describe_all(paths), strict=True))
    rows = [_row(model, installed, archs) for model in models + heads]
    if as_json:
        print_json(rows)
    elif not rows:
        tell("No model is installed. `localspec catalog` recommends one for this machine.")
    else:
        has_notes = any(row["note"] for row in rows)
        print_table(
            ("NAME", "SIZE", "VOCABULARY", "ORIGIN", "NOTE" if has_notes else ""),
            (
                (
                    *(row["name"], size_text(row["size"]), row["vocabulary"][:8]),
                    row["origin"] + (", changed since" if row["changed"] else ""),
                    row["note"],
                )
                for row in rows
            ),
        )
    for broken in installed.broken:
        tell(
            broken.problem
            if broken.name == str(broken.path)
            else f"{broken.name}: {broken.problem}"
        )


def _row(model: LocalModel, installed: Library, archs: Archs) -> dict[str, Any]:
    own, projector = archs[model.path], projectors.find(model)
    kind = {"": "model", modelfile.HEAD: "head"}.get(model.info.unfit, "embedding")
    notes = ["reads images"] if projector else ["for embeddings"] if kind == "embedding" else []
    if isinstance(own, ModelArch) and kind == "head":
        notes.append(_uses(model, own, installed, archs))
    elif isinstance(own, ModelArch) and own.kind and not incompatibility(own, own):
        notes.append(f"has {own.title}")
    return {
        "name": model.name,
        "kind": kind,
        "path": model.path,
        "size": model.info.size,
        "origin": model.origin,
        "architecture": model.info.architecture,
        "vocabulary": model.info.vocabulary_key,
        "changed": model.changed,
        "projector": projector,
        "note": ", ".join(notes),
    }


def _uses(head: LocalModel, own: ModelArch, installed: Library, archs: Archs) -> str:
    if record := distilled.record_of(head):
        return f"distilled from {record.target} on {record.sources}"
    if own.flaw or not own.kind:
        return f"{own.title} that cannot be used" + (f": {own.flaw}" if own.flaw else "")
    fitting = [
        model.name
        for model in installed.models
        if isinstance(theirs := archs[model.path], ModelArch) and not incompatibility(theirs, own)
        if model.info.vocabulary_key == head.info.vocabulary_key
        or pairing.check_match(model, head).match != "none"
    ]
    nobody = f"a model of width {own.target_width}, and none here fits"
    return f"{own.title} for {', '.join(fitting) or nobody}"
