"""The model pool. Models are loaded on demand, and kept while they fit or are in use."""

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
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
from localspec.settings.values import Preset
from localspec_registry.library import LocalModel
from localspec_registry.metadata import modelfile

log = logging.getLogger(__name__)
_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d{1,12}(?:\.\d+)?)(ms|s|m|h)"
_YEAR = 365 * 24 * 3600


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

    `keywords` are those of its load, and `stamps` are those that its files had before the load.
    One that is `retiring` takes no new requests. Its prompts are made one at a time.
    """

    model: Model
    details: ModelDetails
    keywords: dict[str, Any]
    keep_alive: float
    stamps: Mapping[Path, Stamp]
    used: float = field(default_factory=time.time)
    users: int = 0
    retiring: bool = False
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    prompt_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.Task[None] | None = None


class ModelPool:
    """The models in memory. Only the event loop uses it, and loads or unloads one at a time.

    `keywords` are for `load`. They win over a preset's, and those over the `defaults`.
    """

    def __init__(
        self,
        names: ModelNames,
        keywords: Mapping[str, Any],
        keep_alive: float,
        defaults: Mapping[str, Any] = {},
    ) -> None:
        self.names = names
        default_parallel = declared(LoadOptions)["parallel"].default
        self.parallel: int = {**defaults, **keywords}.get("parallel", default_parallel)
        self.entries: list[PoolEntry] = []
        self._keywords, self._keep_alive, self._defaults = keywords, keep_alive, defaults
        self._change_lock = asyncio.Lock()

    @classmethod
    def of(cls, model: Model, presets: Mapping[str, Preset] = {}, preset: str = "") -> Self:
        """A pool of one model, which answers to any name with the defaults of `preset`."""
        details = details_of(model)
        only = ServedModel(model.name, details.file, presets.get(preset, Preset()))
        pool = cls(ModelNames(presets, only=only), {"parallel": details.parallel}, math.inf)
        pool.entries.append(PoolEntry(model, details, {}, math.inf, {}))
        return pool

    async def find(self, name: str) -> ServedModel:
        """Editors that name no model get the one that was used last."""
        self._retire_changed()
        if not (name or self.names.only or self.names.default):
            generators = [each for each in self.entries if not each.details.file.info.unfit]
            if last := max(generators, key=lambda each: each.used, default=None):
                return ServedModel(last.model.name, last.details.file, Preset(load=last.keywords))
        return await in_thread(self.names.find, name)

    @contextlib.asynccontextmanager
    async def use(
        self, served: ServedModel, keep_alive: float | None = None
    ) -> AsyncIterator[PoolEntry]:
        entry = self.entry_for(served)
        if not entry:
            async with self._change_lock:
                entry = self.entry_for(served) or await self._load(served)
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
            self._start_expiry(entry)
            if entry.expiry and not entry.users:
                await asyncio.wait([entry.expiry])

    async def context_of(self, served: ServedModel) -> int:
        """The size that the model's context can grow to, or an estimate if it is not loaded."""
        if entry := self.entry_for(served):
            return entry.model.context
        return await in_thread(expected_context, served.file, self._keywords_of(served))

    def close(self) -> None:
        """Closes every model. The event loop must have ended."""
        while self.entries:
            self.entries.pop().model.close()

    def entry_for(self, served: ServedModel) -> PoolEntry | None:
        if self.names.only:
            return self.entries[0]
        wanted = identity_of(served.file), self._keywords_of(served)
        for each in self.entries:
            if (identity_of(each.details.file), each.keywords) == wanted and not each.retiring:
                return each
        return None

    def _keywords_of(self, served: ServedModel) -> dict[str, Any]:
        return {**self._defaults, **served.preset.load, **self._keywords}

    def _retire_changed(self) -> None:
        """A model whose files are replaced or removed ends its replies, and is then unloaded."""
        for entry in self.entries:
            if not entry.retiring and any(_stamp(p) != s for p, s in entry.stamps.items()):
                entry.retiring = True
                self._start_expiry(entry)

    async def _load(self, served: ServedModel) -> PoolEntry:
        file, keywords = served.file, self._keywords_of(served)
        while self.entries:
            others = [details_of(each.model) for each in self.entries]
            if await in_thread(fits_beside, file, keywords, others):
                break
            await self._unload(min(self.entries, key=lambda each: (each.users > 0, each.used)))

        async def add() -> PoolEntry:
            name = file.path if file.origin == "path" else file.name
            stamps = {path: _stamp(path) for path in _files(file, keywords)}
            model = await in_thread(lambda: load(name, **keywords))
            entry = PoolEntry(model, details_of(model), keywords, self._keep_alive, stamps)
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
        if entry.retiring or entry.keep_alive < math.inf:
            entry.expiry = asyncio.create_task(self._expire(entry))

    async def _expire(self, entry: PoolEntry) -> None:
        await asyncio.sleep(0 if entry.retiring else entry.keep_alive)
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
        await in_thread(entry.model.close)
        log.info(f"Unloaded {entry.model.name}.")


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
