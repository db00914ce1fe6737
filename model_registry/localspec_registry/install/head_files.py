"""Tells from names alone which repos and files on the hub may have a head for a model."""

import re

from localspec_registry.metadata import modelfile
from localspec_registry.metadata.modelfile import sidecar_words, subject

# The words that publishers add to a repo's name for its head, the commonest first.
_SIBLING_WORDS = ("MTP", "DFlash2", "DSpark", "DFlash")


def sibling_repos(repo: str) -> list[str]:
    """The names of the same owner's repos for heads, such as `NAME-MTP-GGUF` for `NAME-GGUF`."""
    name = re.sub(r"(?i)[-_]gguf$", "", repo)
    name, ending = re.sub(r"(?i)-mtp$", "", name), repo[len(name) :]
    if len(repo.partition("/")[2]) > 80:  # The hub's names have at most 96 characters.
        return []
    siblings = [f"{name}-{word}{ending}" for word in _SIBLING_WORDS]
    return [sibling for sibling in siblings if sibling.lower() != repo.lower()]


def beside_model(files: list[str], model: str) -> list[str]:
    """The files of a model's own repo that are named like its head, the best first."""
    # Where the models have `MTP` in their names, a head has such a word once more.
    sidecars = {file for file in files if sidecar_words(file) > sidecar_words(model)}
    other_models = {subject(file) for file in set(files) - sidecars} - {subject(model), ""}
    heads = [f for f in sidecars if subject(f) not in other_models and "mmproj" not in f.lower()]
    return sorted(heads, key=lambda file: (modelfile.quant(file) != "q8_0", len(file), file))


def in_sibling(files: list[str], model: str) -> list[str]:
    """The files of a sibling repo that may be the model's head or hold it, the best first.

    A head by itself is best in Q8_0. Of the copies of the model, the best is in the model's format.
    """

    def rank(file: str) -> tuple[bool, bool, bool, int, str]:
        alone, quant = sidecar_words(file) > 0, modelfile.quant(file)
        wanted = "q8_0" if alone else modelfile.quant(model)
        return not alone, quant != wanted, not quant.startswith("q4"), len(file), file

    whole = [file for file in files if len(modelfile.part_names(file)) == 1]
    return sorted((f for f in whole if not re.search("(?i)mmproj|imatrix", f)), key=rank)
