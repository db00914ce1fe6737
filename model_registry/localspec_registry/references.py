"""Names of models on the hub: `OWNER/REPO[:QUANT]` and pasted links."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from localspec_registry import catalog, modelfile

_REPO = r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_SHORT = re.compile(rf"{_REPO}(?::([\w.-]+))?", re.ASCII)
_LINK = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/{_REPO}"
    r"(?::([\w.-]+)|/(?:blob|resolve|tree)/([^/?#]+)(?:/([^?#]*))?)?/?([?#].*)?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class HubReference:
    repo: str
    quant: str | None = None
    revision: str = "main"
    file: str | None = None


def parse(text: str) -> HubReference | None:
    if link := _LINK.fullmatch(text):
        repo, quant, revision, path, query = link.groups()
        shown = re.search(r"show_file_info=([^&#]+)", query or "")
        path = unquote(shown[1] if shown else path or "")
        file = path if path.lower().endswith(".gguf") else None
        return HubReference(repo, quant and quant.lower(), unquote(revision or "main"), file)
    if (short := _SHORT.fullmatch(text)) and not text.lower().endswith(".gguf"):
        return HubReference(short[1], short[2] and short[2].lower())
    return None


def name_for(repo: str, file: str) -> str:
    """What a repo's file is called once it is on this machine."""
    entry = catalog.published_as(repo, file)
    return entry.name if entry else f"{repo}:{modelfile.quant(file)}".lower()
