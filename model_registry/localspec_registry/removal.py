"""Takes models out of the library, deleting only files that localspec downloaded or built."""

import contextlib
from dataclasses import dataclass

from localspec_registry import folders, index, library, modelfile, pairing
from localspec_registry.errors import LocalspecError


@dataclass(frozen=True)
class Removal:
    """`delete` loses its files, `forget` only its entry; `notes` say what stays and why."""

    delete: list[str]
    forget: list[str]
    notes: list[str]


def plan_removal(text: str) -> Removal:
    """The model goes, and the draft that was pulled with it unless another model needs that."""
    installed, records = library.scan(), index.read()
    name = next((n for n in library.meanings_of(text, installed) if n in records), None)
    if name is None:
        model = library.resolve(text, installed)
        if model.name not in records or records[model.name].location != model.path:
            raise LocalspecError(
                f"localspec did not put {model.path} there, so it will not delete it. "
                "Remove it by hand or with the program that did."
            )
        name = model.name

    def users(draft: str) -> str:
        return ", ".join(
            model.name
            for model in installed.models
            if model.name != name and draft in (d.name for d in pairing.choose(model, installed))
        )

    owned = records[name].origin in index.OWNED
    removal = Removal([name] if owned else [], [] if owned else [name], [])
    if needed_by := users(name):
        removal.notes.append(
            f"{name} is the draft of {needed_by}, which will be slower without it."
        )
    draft = records[name].draft
    if draft in records and records[draft].origin in index.OWNED:
        pulled_for = [other for other, r in records.items() if other != name and r.draft == draft]
        if needed_by := users(draft) or ", ".join(pulled_for):
            removal.notes.append(f"Its draft {draft} stays, for {needed_by}.")
        else:
            removal.delete.append(draft)
    return removal


def remove(removal: Removal) -> None:
    with index.editing() as records:
        for name in removal.forget:
            records.pop(name, None)
        for name in removal.delete:
            record = records.pop(name, None)
            if record and record.location.parent.resolve().parent == folders.models().resolve():
                for part in modelfile.parts(record.location):
                    part.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    record.location.parent.rmdir()
