"""Parses references to models on the hub: `OWNER/REPO[:TAG]` and pasted links."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from localspec_registry.library import catalog
from localspec_registry.metadata import modelfile

_REPO = r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_SHORT = re.compile(rf"{_REPO}(?::([\w.-]+))?", re.ASCII)
_LINK = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_REPO}"
    r"(?::([\w.-]+)|/(blob|resolve|tree)/([^/?#]+)(?:/([^?#]*))?)?/?([?#].*)?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class HubReference:
    """A repo at a revision, with either a tag (`quant`), an exact `file`, or neither."""

    repo: str
    quant: str | None = None
    revision: str = "main"
    file: str | None = None


def parse(text: str) -> HubReference | None:
    if link := _LINK.fullmatch(text):
        repo, tag, view, revision, path, query = link.groups()
        shown = re.search(r"show_file_info=([^&#]+)", query or "")
        path = unquote(shown[1] if shown else path or "")
        file = path if path.lower().endswith(".gguf") else None
        if view == "tree" and not (file or shown):
            tag = path.strip("/")
        return HubReference(repo, _tag(tag), unquote(revision or "main"), file)
    if (short := _SHORT.fullmatch(text)) and not short[1].lower().endswith(".gguf"):
        return HubReference(short[1], _tag(short[2]))
    return None


def _tag(typed: str | None) -> str | None:
    """Normalises a tag. As in Ollama, it may be a file's whole name, and `latest` means none."""
    tag = modelfile.stem(typed or "").lower()
    return None if tag in ("", "latest") else tag


def names_for(repo: str, file: str, revision: str = "main") -> list[str]:
    """The local names that a repo's file may get, the shortest first. Only the last is unique."""
    whole = modelfile.stem(file).replace("/", "-")
    suffix = "" if revision == "main" else f"@{revision[:12]}"
    names = [f"{repo}:{tag}{suffix}".lower() for tag in (modelfile.quant(file), whole)]
    entry = catalog.published_as(repo, file)
    return [entry.name, *names] if entry and revision in ("main", entry.revision) else names


def has_tag(file: str, tag: str) -> bool:
    """Whether the tag is the file's quantisation, the end of its name, or one of its folders."""
    path = modelfile.stem(file).lower()
    ending = re.search(rf"(?<![a-z0-9]){re.escape(tag)}$", path.replace("/", "-"))
    return bool(ending) or tag == modelfile.quant(file) or f"/{tag}/" in f"/{path}/"


def safe_name(name: str) -> str:
    """One harmless path component for a name that a repo or a user chose."""
    return re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII).lstrip(".")[-150:] or "_"
