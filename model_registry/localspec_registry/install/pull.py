"""Implements `pull`: it installs a target, and then its projector and a draft that suits it."""

from dataclasses import dataclass

from localspec_registry import library
from localspec_registry.convert import Quantiser
from localspec_registry.errors import DownloadError, LocalspecError, ModelNotFoundError
from localspec_registry.install import installer, select_file
from localspec_registry.install.pull_extras import ExtrasPuller
from localspec_registry.library import LocalModel, catalog, index, references
from localspec_registry.library.references import HubReference
from localspec_registry.metadata import modelfile
from localspec_registry.progress import Progress, Report


@dataclass(frozen=True)
class Pair:
    """The models that `pull` installed. Each has a `name` and a `path`. `draft` may be a head."""

    target: LocalModel
    draft: LocalModel | None


def pull(
    name: str,
    report: Report,
    quantise: Quantiser,
    with_draft: bool = True,
    build: bool = False,
    with_projector: bool = True,
) -> Pair:
    name = name.strip()
    if listed := catalog.find(name):
        target = installer.install_entry(listed[0], report, quantise, build)
    elif reference := references.parse(name):
        target = _pull_from_hub(name, reference, report, quantise, build)
    else:
        raise ModelNotFoundError(
            f"The catalog has no model called {name}.{catalog.suggest(name)} "
            "Try `localspec search`, or give OWNER/REPO or a huggingface.co link."
        )
    index.change(target.name, asked=True)
    if target.info.unfit:
        return Pair(target, None)
    extras = ExtrasPuller(target, report)
    if with_projector:
        extras.projector()
    if not with_draft:
        return Pair(target, None)
    try:
        draft = extras.head() or extras.draft_model(quantise, build)
    except LocalspecError as error:
        raise DownloadError(
            f"{target.name} is installed and usable, but its draft is not. {error}"
        ) from error
    if draft is None:
        report(Progress("note", f"No smaller model suits {target.name}; it will run on lookup."))
    elif draft.path != target.path:
        index.change(target.name, **{"head" if draft.info.unfit else "draft": draft.name})
    return Pair(target, draft)


def _pull_from_hub(
    text: str, reference: HubReference, report: Report, quantise: Quantiser, build: bool
) -> LocalModel:
    repo, revision, file = reference.repo, reference.revision, reference.file
    if not build:
        for name in library.candidate_names(text, library.scan(), strict=True):
            if model := installer.intact(name, report):
                report(Progress("note", f"{model.name} is already installed."))
                return model
        listed = select_file.Repo(repo, revision, report)
        if file or listed.ggufs or not any(f.endswith(".safetensors") for f in listed.files):
            file = modelfile.part_names(file)[0] if file else listed.model(reference.quant)
            return installer.install_published(
                listed.local_name(file), repo, file, report, revision
            )
    quant = reference.quant or "q4_k_m"
    name = f"{repo}:{quant}".lower()
    return installer.install_built(name, repo, revision, quant, report, quantise)
