"""Takes models out of the library, deleting only files that localspec downloaded or built."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from localspec_registry import library, pairing, storage
from localspec_registry.errors import LocalspecError, StorageError
from localspec_registry.library import Library, LocalModel, index
from localspec_registry.metadata import model_arch
from localspec_registry.pairing import borrowed, distilled

_MOST_USERS_NAMED = 5


@dataclass(frozen=True)
class Removal:
    """A plan to remove models. `delete` lose their files, and `forget` only their entries.

    `notes` say what stays and why.
    """

    delete: list[str]
    forget: list[str]
    notes: list[str]


def plan_removal(text: str) -> Removal:
    """Plans to remove a model, and its drafts unless they are still needed or were asked for."""
    installed, records = library.scan(), index.read()
    name = next((n for n in library.candidate_names(text, installed) if n in records), None)
    if name is None:
        model = library.resolve(text, installed)
        if model.name not in records or records[model.name].location != model.path:
            raise LocalspecError(
                f"localspec did not put {model.path} there, so it will not delete it. "
                "Remove it by hand or with the program that did."
            )
        name = model.name

    def users(draft: str) -> str:
        found = (user for user in _users(draft, installed) if user != name)
        first = list(itertools.islice(found, _MOST_USERS_NAMED + 1))
        others = " and others" if first[_MOST_USERS_NAMED:] else ""
        return ", ".join(first[:_MOST_USERS_NAMED]) + others

    owned = records[name].origin in index.OWNED
    removal = Removal([name] if owned else [], [] if owned else [name], [])
    if needed_by := users(name):
        removal.notes.append(
            f"{name} is the draft of {needed_by}, which will be slower without it."
        )
    for draft in (records[name].head, records[name].draft):
        if draft in records and records[draft].origin in index.OWNED:
            if needed_by := users(draft) or ", ".join(sorted(_pulled_for(draft, records) - {name})):
                removal.notes.append(f"Its draft {draft} stays, for {needed_by}.")
            elif records[draft].asked:
                removal.notes.append(f"Its draft {draft} stays, as you pulled that yourself.")
            else:
                removal.delete.append(draft)
    target = installed.get(name)
    for head, _ in distilled.heads_of(target, installed) if target else ():
        removal.notes.append(f"Its distilled head stays. To delete that: localspec rm {head.name}")
    return removal


def remove(removal: Removal) -> None:
    """Removes each model's files and entry together, so the index is right after a failure."""
    names = removal.forget + removal.delete
    for done, name in enumerate(names):
        with index.editing() as records:
            record = records.pop(name, None)
            if not (record and name in removal.delete and (files := record.own_files)):
                continue
            try:
                for file in files:
                    storage.delete(file)
            except OSError as error:
                gone = f"Removed {' and '.join(names[:done])}. " if done else ""
                in_use = storage.in_use(error)
                advice = "If it is loaded, close it first" if in_use else "Check its permissions"
                raise StorageError(
                    f"{gone}Cannot delete {error.filename}: {error.strerror}. {advice}, "
                    f"then run: localspec rm {name}"
                ) from error
            with contextlib.suppress(OSError):
                files[0].parent.rmdir()
    borrowed.delete_unused()


def remove_if_unwanted(draft: str) -> None:
    records = index.read()
    if draft in records and not (records[draft].asked or _pulled_for(draft, records)):
        remove(Removal([draft], [], []))


def _users(draft: str, installed: Library) -> Iterator[str]:
    """The models whose automatic draft it is.

    Ranking all drafts for all models would take the square of their number. So the draft must
    first win against those that have beaten it for other models.
    """

    def best(model: LocalModel, among: Library) -> str:
        return "".join(d.name.removeprefix(borrowed.PREFIX) for d in pairing.choose(model, among))

    model_arch.describe_all(model.path for model in installed.everything)  # One write of its cache.
    rivals = installed.subset({draft})
    for model in installed.models:
        if best(model, rivals) != draft:
            continue
        if (winner := best(model, installed)) == draft:
            yield model.name
        else:
            rivals = installed.subset({winner, *(each.name for each in rivals.everything)})


def _pulled_for(draft: str, records: dict[str, index.LibraryEntry]) -> set[str]:
    return {name for name, record in records.items() if draft in (record.draft, record.head)}
