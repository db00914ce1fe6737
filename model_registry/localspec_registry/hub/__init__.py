"""Makes requests to the Hugging Face hub, retries them, and explains its refusals plainly."""

import contextlib
import contextvars
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from localspec_registry.errors import (
    DownloadError,
    NotOnHubError,
    UnavailableError,
    UnreachableError,
)
from localspec_registry.metadata.header import Header, parse_header
from localspec_registry.progress import Progress, Report

RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
# The hub counts requests in windows of five minutes.
_LONGEST_WAIT = 300.0
_LARGEST_FILE = 1 << 50
_PROXIES = ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY")
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")

# Otherwise the client makes a request of its own, to the endpoint that was set at its import.
constants.HF_HUB_DISABLE_TELEMETRY = True

_retries = contextvars.ContextVar("retries", default=True)

T = TypeVar("T")


@dataclass(frozen=True)
class RemoteFile:
    """A file in a repo at one commit. `etag` is its SHA-256, or for a small file its Git hash."""

    repo: str
    name: str
    commit: str
    size: int
    etag: str

    @property
    def hashed(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.etag))


@contextlib.contextmanager
def without_retries() -> Iterator[None]:
    """Makes this thread's requests fail at once, for a command that can answer without the hub."""
    token = _retries.set(False)
    try:
        yield
    finally:
        _retries.reset(token)


def get_list(route: str, what: str, read: Callable[[Any], T]) -> tuple[list[T], str]:
    """One page of a list from the hub's API, with each item `read`, and the next page's query."""
    response = huggingface_hub.get_session().get(
        f"{_endpoint()}/api/{route}",
        headers=build_hf_headers(library_name="localspec"),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hf_raise_for_status(response)
    try:
        items = [read(each) for each in response.json()]
    except (ValueError, KeyError, TypeError) as error:
        raise DownloadError(
            f"{_endpoint()} gave no list of {what}. Check HF_ENDPOINT and any "
            "proxy, and whether the network wants you to sign in."
        ) from error
    # Only the query is followed, as the token must not go to another host.
    return items, urlsplit(response.links.get("next", {}).get("url", "")).query


def list_files(repo: str, revision: str, report: Report) -> dict[str, int]:
    """The repo's files, with their sizes. `HfApi`'s listings have no time-out, and retry unseen."""
    tree = f"models/{repo}/tree/{quote(revision, safe='')}"

    def read(item: Any) -> tuple[str, int] | None:
        if item["type"] != "file":
            return None
        if not 0 <= (size := item.get("size", 0)) < _LARGEST_FILE:
            raise ValueError(size)
        return str(item["path"]), int(size)

    def page(query: str) -> tuple[dict[str, int], str]:
        files, following = get_list(f"{tree}?{query}", f"files for {repo}", read)
        return dict(filter(None, files)), following

    pages, query = dict[str, dict[str, int]](), "recursive=true"
    while query and query not in pages:
        pages[query], query = retrying(repo, functools.partial(page, query), report)
    return {name: size for files in pages.values() for name, size in files.items()}


def locate(repo: str, name: str, revision: str, report: Report) -> RemoteFile:
    def ask() -> huggingface_hub.HfFileMetadata:
        url = huggingface_hub.hf_hub_url(repo, name, revision=revision, endpoint=_endpoint())
        return huggingface_hub.get_hf_file_metadata(url, endpoint=_endpoint())

    found = retrying(repo, ask, report)
    if found.size is None or not found.etag:
        raise DownloadError(
            f"{_endpoint()} gave no size or hash for {name}. Check HF_ENDPOINT and any proxy."
        )
    return RemoteFile(repo, name, found.commit_hash or revision, found.size, found.etag)


@contextlib.contextmanager
def stream(file: RemoteFile, start: int, end: int | None = None) -> Iterator[httpx2.Response]:
    """A GET of the bytes from `start`. With a status other than 206, the body starts at 0."""
    url = huggingface_hub.hf_hub_url(
        file.repo, file.name, revision=file.commit, endpoint=_endpoint()
    )
    headers = build_hf_headers(library_name="localspec") | {"Accept-Encoding": "identity"}
    if start or end:
        headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"
    # The client drops the token when a redirect leaves the hub's origin.
    session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with session.stream("GET", url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        yield response


def read_header(file: RemoteFile, report: Report, copy: BinaryIO | None = None) -> Header:
    """The header of a GGUF file, without fetching its weights. `copy` gets the bytes that came."""

    def fetch(start: int, count: int) -> bytes:
        body = bytearray()
        with stream(file, start, start + count) as response:
            skip = 0 if response.status_code == 206 else start
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) >= skip + count:
                    break
        if copy:
            copy.write(body[skip : skip + count])
        return bytes(body[skip : skip + count])

    return parse_header(
        lambda start, count: retrying(file.repo, lambda: fetch(start, count), report),
        file.size,
        f"{file.repo}/{file.name}",
    )


def retrying(
    repo: str, request: Callable[[], T], report: Report, progress: Callable[[], int] = lambda: 0
) -> T:
    """Repeats a request with back-off. The tries start afresh whenever `progress` has grown."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "on", "yes"):
        raise UnreachableError(
            f"HF_HUB_OFFLINE is set, so {repo} cannot be fetched. Unset it first."
        )
    _require_client()
    waits, furthest = list(RETRY_SECONDS), progress()
    while True:
        asked, advice, failure = 0.0, "Check the connection", DownloadError
        try:
            return request()
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (408, 429) and status < 500:
                raise _refusal(repo, error) from error
            trouble, asked = f"the hub answered {status}", _asked_wait(error.response)
            if status == 429:
                trouble += ", as its rate limit is reached"
                advice = "Wait five minutes, or set HF_TOKEN for a higher limit,"
        except httpx2.RequestError as error:
            trouble = f"the connection failed ({error or type(error).__name__})"
            failure = UnreachableError
            if proxies := _set_variables(*_PROXIES):
                advice += f" and the proxy in {proxies},"
        except (errors.HFValidationError, errors.OfflineModeIsEnabled, httpx2.InvalidURL) as error:
            raise DownloadError(f"Cannot ask the hub for {repo}: {error}") from error
        if not _retries.get():
            raise failure(f"Cannot fetch {repo}: {trouble}. {advice} and try again.")
        if progress() > furthest:
            waits, furthest = list(RETRY_SECONDS), progress()
        if not waits:
            raise failure(
                f"Cannot fetch {repo}: {trouble}. {advice} and pull again; "
                "what has arrived is kept."
            )
        wait = max(waits.pop(0), asked)
        # The note comes each second, since a caller can cancel only while it is reported to.
        for _ in range(naps := max(1, math.ceil(wait))):
            report(Progress("note", f"{repo}: {trouble}; trying again in {wait:g} s."))
            time.sleep(wait / naps)


def _asked_wait(response: httpx2.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    asked = limit.reset_in_seconds if limit and response.status_code == 429 else 0
    after = response.headers.get("Retry-After", "")
    return min(max(asked, float(after) if after.isdecimal() else 0), _LONGEST_WAIT)


def _require_client() -> None:
    """Makes the HTTP client, and explains any environment variable that prevents it."""
    try:
        huggingface_hub.get_session()
        httpx2.Headers(build_hf_headers(), encoding="ascii")
    except UnicodeError:
        raise DownloadError("HF_TOKEN has characters that no token has. Copy it again.") from None
    except OSError as error:
        raise DownloadError(
            f"Cannot read the certificates in {_set_variables(*_CERTIFICATES) or 'the system'}: "
            f"{error.strerror}. Correct or unset it."
        ) from error
    except (ValueError, ImportError, httpx2.InvalidURL):
        # The cause may quote a password.
        where = _set_variables(*_PROXIES, "NO_PROXY") or "the system settings"
        raise DownloadError(
            f"The proxy in {where} cannot be used. "
            "Unset it, or give an http:// address; socks5:// needs `pip install socksio`."
        ) from None


def _set_variables(*variables: str) -> str:
    """The names of those variables that are set, in whichever letter case, joined by "or"."""
    return " or ".join(
        key for key, value in os.environ.items() if value and key.upper() in variables
    )


def _refusal(repo: str, error: errors.HfHubHTTPError) -> DownloadError:
    """The error for an HTTP status. Only after an `UnavailableError` is another file tried."""
    response, status = error.response, error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return UnavailableError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then set HF_TOKEN to a token of that account."
        )
    words = " ".join((error.server_message or "").split()).rstrip(".")
    said = f"{status}: {words:.300}" if words else str(status)
    if status == 402:
        return DownloadError(
            f"The hub refuses {repo}, as your allowance for downloads is used up ({said}). "
            "Pull again when it is renewed; what has arrived is kept."
        )
    about_repo = "X-Error-Code" in response.headers
    if status == 401 and "Authorization" in response.request.headers and not about_repo:
        remedy = (
            "Renew or unset HF_TOKEN" if _set_variables("HF_TOKEN") else "Run `hf auth login` again"
        )
        return DownloadError(f"The hub does not accept your token ({said}). {remedy}.")
    if status in (404, 410):
        return NotOnHubError(f"The hub has no such file or repo: {repo} ({said}). Check the name.")
    if words and status != 401:
        return UnavailableError(f"The hub refuses {repo} ({said}).")
    return NotOnHubError(
        f"The hub refuses {repo} ({said}). Check the name; a private repo needs HF_TOKEN."
    )


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
