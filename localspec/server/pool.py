"""The model pool. Models are loaded on demand, and kept while they fit or are in use."""

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from localspec.api.entry import load
from localspec.api.model import Model
from localspec.api.model_details import ModelDetails, details_of
from localspec.errors import DecodeError, LoadError, OptionError
from localspec.options import LoadOptions, declared
from localspec.server.estimates import expected_context, fits_beside
from localspec.server.names import ModelNames, ServedModel, identity_of
from localspec.server.threads import in_thread, run_to_completion
from localspec.settings.values import Defaults, Preset
from localspec_registry.library import LocalModel
from localspec_registry.metadata import modelfile
from localspec_registry.progress import Report

log = logging.getLogger(__name__)
_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d{1,12}(?:\.\d+)?)(ms|s|m|h)"
_YEAR = 365 * 24 * 3600
# How often an idle model's files and settings are looked at.
CHECK_SECONDS = 5.0


def seconds_of(keep_alive: str | float) -> float:
    """Seconds, or a span such as `5m` or `1h30m`. A negative one is for ever."""
    text = str(keep_alive).strip()
    if re.fullmatch(r"-?\d+(\.\d+)?(e[+-]\d+)?", text):
        seconds = float(text)
    elif re.fullmatch(f"-?({_SPAN}){{1,4}}", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, text))
        if text.startswith("-"):
            seconds = -seconds
    else:
        raise OptionError(
            f"keep_alive must be seconds, a span such as 5m, or -1 for ever, not {text!r:.60}."
        )
    return seconds if 0 <= seconds < _YEAR else math.inf


def _as_seconds(given: object) -> object:
    return seconds_of(given) if isinstance(given, str | int | float) else given


KeepAlive = Annotated[float | None, BeforeValidator(_as_seconds)]
# A file's inode, size and time of change, or None if it is not there.
Stamp = tuple[int, int, int] | None


@dataclass(eq=False)
class PoolEntry:
    """A model in memory, which stays for `keep_alive` seconds after it was last `used`.

    It was loaded as `served`, with `keywords`. `stamps` are those of its files before the load.
    One that is `retiring` takes no new requests. Its prompts are made one at a time.
    It does not expire while its user has `connections` to it, but may make way for another model.
    """

    model: Model
    details: ModelDetails
    served: ServedModel
    keywords: dict[str, Any]
    keep_alive: float
    stamps: Mapping[Path, Stamp]
    used: float = field(default_factory=time.time)
    users: int = 0
    retiring: bool = False
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    prompt_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.Task[None] | None = None
    connections: set[object] = field(default_factory=set)

    @property
    def stays_seconds(self) -> float:
        return math.inf if self.connections else self.keep_alive


class ModelPool:
    """The models in memory. Only the event loop uses it, and loads or unloads one at a time.

    `keywords` are for `load`. They win over a preset's, and those over the settings'.
    """

    def __init__(self, names: ModelNames, keywords: Mapping[str, Any], keep_alive: float) -> None:
        self.names = names
        self.entries: list[PoolEntry] = []
        self._keywords, self._keep_alive = keywords, keep_alive
        self._change_lock = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        settings: Callable[[], Defaults] = Defaults,
        preset: str = "",
        keywords: Mapping[str, Any] = {},
    ) -> Self:
        """A pool of one model, which answers to any name with the defaults of `preset`.

        `keywords` are those with which the model was loaded.
        """
        details = details_of(model)
        only = ServedModel(model.name, details.file, settings().presets.get(preset, Preset()))
        pool = cls(ModelNames(settings, only), {"parallel": details.parallel}, math.inf)
        pool.entries.append(PoolEntry(model, details, only, dict(keywords), math.inf, {}))
        return pool

    @property
    def parallel(self) -> int:
        keywords = {**self.names.settings().load, **self._keywords}
        return int(keywords.get("parallel", declared(LoadOptions)["parallel"].default))

    async def find(self, name: str) -> ServedModel:
        """Editors that name no model get the one that was used last."""
        self.retire_changed()
        if not (name or self.names.only or self.names.settings().model):
            generators = [
                each
                for each in self.entries
                if not (each.details.file.info.unfit or each.served.private)
            ]
            if last := max(generators, key=lambda each: each.used, default=None):
                loading = last.served.preset.load
                return ServedModel(last.model.name, last.details.file, Preset(load=loading))
        return await in_thread(self.names.find, name)

    @contextlib.asynccontextmanager
    async def use(
        self, served: ServedModel, keep_alive: float | None = None, progress: Report | None = None
    ) -> AsyncIterator[PoolEntry]:
        entry = self.entry_for(served)
        if not entry:
            async with self._change_lock:
                entry = self.entry_for(served) or await self._load(served, progress)
        if entry.expiry:
            entry.expiry.cancel()
        entry.users += 1
        entry.used = time.time()
        if keep_alive is not None and not self.names.only:
            entry.keep_alive = keep_alive
        try:
            yield entry
        except (LoadError, DecodeError):
            # Its file has changed or its worker is lost, so the next request loads it anew.
            if not self.names.only:
                entry.retiring = True
            raise
        finally:
            entry.users -= 1
            self._start_expiry(entry)

    async def release(self, served: ServedModel) -> None:
        """Unloads the model now, or else as soon as it is not in use."""
        if (entry := self.entry_for(served)) and not self.names.only:
            entry.keep_alive = 0
            entry.connections.clear()
            self._start_expiry(entry)
            if entry.expiry and not entry.users:
                await asyncio.wait([entry.expiry])

    def disconnect(self, connection: object) -> None:
        for entry in self.entries:
            if connection in entry.connections:
                entry.connections.remove(connection)
                self._start_expiry(entry)

    def unload_soon(self, names: Sequence[str], as_drafts: bool) -> Future[list[str]]:
        """Unloads these models when their replies end, and names them. Any thread may call it.

        With `as_drafts`, also the models that they draft for.
        """

        def is_meant(model: Model) -> bool:
            return model.name in names or (as_drafts and any(n in names for n in model.drafts))

        async def unload() -> list[str]:
            async with self._change_lock:
                meant = [entry for entry in self.entries if is_meant(entry.model)]
                for entry in meant:
                    entry.retiring = True
                    self._start_expiry(entry)
            for entry in meant:
                await entry.closed.wait()
            return list(dict.fromkeys(entry.model.name for entry in meant))

        if self._loop and not self._loop.is_closed():
            return asyncio.run_coroutine_threadsafe(unload(), self._loop)
        (nothing := Future[list[str]]()).set_result([])
        return nothing

    async def context_of(self, served: ServedModel) -> int:
        """The size that the model's context can grow to, or an estimate if it is not loaded."""
        if entry := self.entry_for(served):
            return entry.model.context
        return await in_thread(expected_context, served.file, self.keywords_of(served))

    def close(self) -> None:
        """Closes every model. The event loop must have ended."""
        while self.entries:
            self.entries.pop().model.close()

    def entry_for(self, served: ServedModel) -> PoolEntry | None:
        if self.names.only:
            return self.entries[0]
        wanted = identity_of(served.file), self.keywords_of(served)
        for each in self.entries:
            if (identity_of(each.details.file), each.keywords) == wanted and not each.retiring:
                return each
        return None

    def keywords_of(self, served: ServedModel) -> dict[str, Any]:
        if self.names.only:
            return self.entries[0].keywords
        return {
            **self.names.settings().load,
            **served.preset.load,
            **self._keywords,
            **served.overrides,
        }

    def _has_changed(self, entry: PoolEntry) -> bool:
        """Whether its files are replaced or removed, or the settings now load it in another way."""
        if self.names.only:
            return False
        served, presets = entry.served, self.names.settings().presets
        if served.name != served.file.name:
            served = replace(served, preset=presets.get(served.name, served.preset))
        if self.keywords_of(served) != entry.keywords:
            return True
        return any(_stamp(path) != stamp for path, stamp in entry.stamps.items())

    def retire_changed(self) -> None:
        """A model that has changed ends its replies, and is then unloaded."""
        for entry in self.entries:
            if not entry.retiring and self._has_changed(entry):
                entry.retiring = True
                self._start_expiry(entry)

    async def _load(self, served: ServedModel, progress: Report | None) -> PoolEntry:
        self._loop = asyncio.get_running_loop()
        file, keywords = served.file, self.keywords_of(served)
        while self.entries:
            others = [details_of(each.model) for each in self.entries]
            if await in_thread(fits_beside, file, keywords, others):
                break
            await self._unload(min(self.entries, key=_demand))

        async def add() -> PoolEntry:
            name = file.path if file.origin == "path" else file.name
            stamps = {path: _stamp(path) for path in _files(file, keywords)}
            model = await in_thread(lambda: load(name, progress=progress, **keywords))
            entry = PoolEntry(model, details_of(model), served, keywords, self._keep_alive, stamps)
            log.info(f"Loaded {model.name} on {model.device}, for up to {model.context} tokens.")
            for notice in entry.details.notices:
                log.info(notice)
            self.entries.append(entry)
            self._start_expiry(entry)  # Its client may have left.
            return entry

        return await run_to_completion(add())

    def _start_expiry(self, entry: PoolEntry) -> None:
        """Starts the model's time to be unloaded, unless it is in use."""
        if entry.users:
            return
        entry.used = time.time()
        entry.idle.set()
        if entry.expiry:
            entry.expiry.cancel()
        if not self.names.only:
            entry.expiry = asyncio.create_task(self._expire(entry))

    async def _expire(self, entry: PoolEntry) -> None:
        """A deleted file keeps its room on the disk for as long as it is loaded."""
        end = time.monotonic() + (0 if entry.retiring else entry.stays_seconds)
        while (left := end - time.monotonic()) > 0 and entry in self.entries:
            await asyncio.sleep(min(left, CHECK_SECONDS))
            if self._has_changed(entry):
                break
        async with self._change_lock:
            if entry in self.entries:
                await self._unload(entry)

    async def _unload(self, entry: PoolEntry) -> None:
        was_retiring, entry.retiring = entry.retiring, True
        try:
            while entry.users:
                entry.idle.clear()
                await entry.idle.wait()
        except asyncio.CancelledError:
            entry.retiring = was_retiring
            raise
        self.entries.remove(entry)
        try:
            await in_thread(entry.model.close)
        finally:
            entry.closed.set()
        log.info(f"Unloaded {entry.model.name}.")


def _demand(entry: PoolEntry) -> tuple[bool, bool, float]:
    """The model with the least is the first to make way."""
    return entry.users > 0, bool(entry.connections), entry.used


def _files(file: LocalModel, keywords: Mapping[str, Any]) -> list[Path]:
    """The files that decide the model's answers. A draft's file does not."""
    adapters = keywords.get("lora")
    served = [*adapters] if isinstance(adapters, list | tuple) else [adapters]
    served.append(keywords.get("projector"))
    return [*modelfile.parts(file.path), *(Path(os.path.expanduser(n)) for n in served if n)]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
