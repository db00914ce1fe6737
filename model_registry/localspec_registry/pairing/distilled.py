"""Finds the heads that were distilled from a model, and the models that one can be made for."""

from localspec_registry.library import Library, LocalModel
from localspec_registry.metadata import distilled, graphs
from localspec_registry.metadata.distilled import DistillRecord


def record_of(draft: LocalModel) -> DistillRecord | None:
    return distilled.record_of(draft.path) if draft.info.architecture == "eagle3" else None


def is_from(record: DistillRecord, target: LocalModel) -> bool:
    return record.weights == distilled.weights_digest(target.path)


def heads_of(target: LocalModel, library: Library) -> list[tuple[LocalModel, DistillRecord]]:
    """The installed heads that were distilled from these very weights, the longest run first."""
    records = ((head, record_of(head)) for head in library.heads)
    found = [(head, record) for head, record in records if record and is_from(record, target)]
    return sorted(found, key=lambda pair: -pair[1].minutes)


def obstacle(target: LocalModel) -> str:
    """Why no head can be distilled from this model; nothing if one can."""
    if target.info.unfit:
        return f"it is {target.info.unfit}"
    if (architecture := target.info.architecture) not in graphs.LAYER_INPUTS:
        return f"llama.cpp does not give the inputs of the layers of {architecture}"
    return ""
