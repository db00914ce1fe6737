"""Adds files that are already on this machine to the library."""

from pathlib import Path

from localspec_registry import discovery, index, library, modelfile
from localspec_registry.errors import ModelFileError, ModelNotFoundError
from localspec_registry.library import LocalModel
from localspec_registry.progress import Progress, Report


def import_path(path: Path, quant: str, report: Report) -> list[LocalModel]:
    """Registers a GGUF file or a folder of them where they lie, or converts safetensors."""
    path = path.expanduser().absolute()
    if not path.is_dir():
        return [_register(modelfile.parts(path)[0])]
    files = discovery.gguf_files(path)
    if not files and any(path.glob("*.safetensors")):
        from localspec_registry.install import install_folder

        name = library.unused_name(f"{path.resolve().name}:{quant}".lower(), set(index.read()))
        return [install_folder(name, path, quant.lower(), report)]
    models = []
    for file in files:
        try:
            models.append(_register(file))
        except ModelFileError as error:
            report(Progress("note", f"Skipped: {error}"))
    if not models:
        raise ModelNotFoundError(f"{path} holds no usable .gguf or .safetensors model. Check it.")
    return models


def _register(path: Path) -> LocalModel:
    if unfit := modelfile.describe(path).unfit:
        raise ModelFileError(f"{path} is {unfit}, which cannot write text. Import a model instead.")
    records = index.read()
    name = next((name for name, record in records.items() if record.location == path), None)
    if name is None or records[name].origin not in index.OWNED:
        # The name of a file that has gone is free, so importing a moved file mends its entry.
        taken = {name for name, record in records.items() if record.location.exists()}
        name = name or library.unused_name(modelfile.stem(path.name).lower(), taken)
        index.add(name, path, "imported")
    return library.resolve(name)
