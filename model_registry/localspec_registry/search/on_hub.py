"""Searches the hub for GGUF repos, within a few seconds whatever the network does.

Anyone can write a repo's metadata. So nothing is taken from it but numbers and plain names.
"""

import functools
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

from localspec_registry import hub, library
from localspec_registry.errors import DownloadError, UnavailableError, UnreachableError
from localspec_registry.install.select_file import Repo
from localspec_registry.library import Library, catalog, references
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.traits import template_capabilities
from localspec_registry.progress import Progress, Report, ignore
from localspec_registry.search import repos
from localspec_registry.search.summary import (
    CAPABILITIES,
    ModelSummary,
    facts_text,
    in_order,
    of_entry,
)

# The wait for the hub's list of repos, and again for all their lists of files.
WAIT_SECONDS = 5.0
# So many times the wanted number of repos are asked for, since some are left out.
_SURPLUS = 3
_WHAT = "the hub's search results"
_EXPAND = ("downloads", "gated", "gguf", "pipeline_tag", "siblings", "tags")
_OTHER_TASKS = re.compile(r"-to-(image|video|speech|audio|3d)|speech-recognition")
_KINDS: dict[str, catalog.Purpose] = {
    "feature-extraction": "embedding",
    "sentence-similarity": "embedding",
    "text-ranking": "reranking",
}

T = TypeVar("T")


@dataclass(frozen=True)
class _FoundRepo:
    """One result of the hub's search. The hub has read the header of one of the repo's files."""

    name: str
    architecture: str
    description: str
    kind: catalog.Purpose
    capabilities: tuple[str, ...]
    licence: str


def search(
    words: Sequence[str], limit: int, installed: Library, report: Report
) -> list[ModelSummary]:
    """The most downloaded repos that have the words in their names, or as capabilities."""
    needed = {word.lower() for word in words} & set(CAPABILITIES)
    query = {
        "search": " ".join(word for word in words if word.lower() not in needed),
        "filter": "gguf",
        "sort": "downloads",
        "limit": _SURPLUS * limit,
        "expand": _EXPAND,
    }
    route = "models?" + urlencode({k: v for k, v in query.items() if v}, True, errors="replace")
    ask = functools.partial(hub.get_list, route, "models", _read)
    try:
        results, _ = _started(lambda: hub.retrying(_WHAT, ask, ignore)).result(WAIT_SECONDS)
    except TimeoutError:
        raise UnreachableError(
            f"The hub did not answer in {WAIT_SECONDS:g} seconds. Check the connection."
        ) from None
    except UnavailableError as error:
        status = re.search(r"\((\d{3}.*)\)", str(error))
        raise UnavailableError(
            f"The hub does not allow a search ({status[1] if status else error}). "
            "A mirror in HF_ENDPOINT may have only downloads."
        ) from error
    found = [each for each in results if each and needed <= set(each.capabilities)][:limit]
    listings = [_started(functools.partial(Repo, each.name, "main", ignore)) for each in found]
    deadline, summaries = time.monotonic() + WAIT_SECONDS, []
    for each, listing in zip(found, listings, strict=True):
        try:
            repo = listing.result(max(0.0, deadline - time.monotonic()))
        except (TimeoutError, DownloadError):
            report(Progress("note", f"{each.name} is left out, as the hub did not list its files."))
        else:
            summaries += [_summary(each, repo, f, installed) for f in repos.model_files(repo)[:1]]
    return summaries


def _started(request: Callable[[], T]) -> Future[T]:
    """Runs a request on a thread that nothing waits for, as no time-out covers a name's lookup."""
    future = Future[T]()

    def run() -> None:
        try:
            with hub.without_retries():
                future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _read(item: Any) -> _FoundRepo | None:
    """None stands for a repo of something else, such as an image generator or a head."""
    name, header = _plain(item["id"]), _of_type(item.get("gguf"), dict)
    architecture, task = _plain(header.get("architecture")), _plain(item.get("pipeline_tag"))
    is_other = _OTHER_TASKS.search(task) or modelfile.HEAD_ARCHITECTURE.search(architecture)
    if is_other or not references.parse(name):
        return None
    tags = [_plain(tag, ":") for tag in _of_type(item.get("tags"), list)]

    def tagged(prefix: str) -> str:
        return next((tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)), "")

    parameters = _count(header.get("total"))
    if architecture == "clip":  # The hub has read the projector's header.
        architecture, parameters = "", 0
    base, downloads = tagged("base_model:quantized:"), _count(item.get("downloads"))
    files = [_of_type(each, dict).get("rfilename") for each in _of_type(item.get("siblings"), list)]
    embeds = modelfile.EMBEDDER_ARCHITECTURE.search(architecture)
    kind = _KINDS.get(task, "embedding" if embeds else "text")
    template = _of_type(header.get("chat_template"), str) if kind == "text" else ""
    return _FoundRepo(
        name,
        architecture,
        facts_text(
            parameters,
            architecture,
            f"from {base}" if base else "",
            f"{downloads:,} downloads" if downloads else "",
            "gated" if item.get("gated") else "",
        ),
        kind,
        in_order(template_capabilities(template), any("mmproj" in str(f).lower() for f in files)),
        tagged("license:"),
    )


def _of_type(value: object, kind: type[T]) -> T:
    """The value, or an empty one if it is of another type."""
    return value if isinstance(value, kind) else kind()


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 10**15 else 0


def _plain(value: object, more: str = "") -> str:
    text = _of_type(value, str)
    return text if re.fullmatch(rf"[\w./{more}-]{{1,200}}", text, re.ASCII) else ""


def _summary(found: _FoundRepo, repo: Repo, file: str, installed: Library) -> ModelSummary:
    if entry := catalog.published_as(repo.name, file):
        return of_entry(entry, installed)
    name, size = repos.name_of(repo, file), repo.size(file)
    drafts: tuple[str, ...] = ()
    head_size = 0
    if re.search("(?i)mtp", f"{repo.name} {file}"):
        drafts = ("probably built-in",)
    elif found.kind == "text" and (head := repos.likely_head(repo, file)):
        listed = catalog.find(head[0])
        drafts, head_size = (f"probably {head[0] if listed else 'a head in its repo'}",), head[2]
    return ModelSummary(
        name=name,
        description=found.description,
        kind=found.kind,
        capabilities=found.capabilities,
        size=size,
        pair_size=size + head_size,
        active_share=repos.likely_active_share(repo.name, found.architecture),
        drafts=drafts,
        licence=found.licence,
        installed=any(map(installed.find, library.candidate_names(name, installed, strict=True))),
    )
