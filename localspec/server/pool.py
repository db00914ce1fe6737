"""The models in memory: loaded on demand, kept while they fit, and never unloaded in use."""

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from localspec.api.entry import load
from localspec.api.model import Model
from localspec.api.model_details import details_of
from localspec.errors import DecodeError, LoadError, OptionError
from localspec.options import LoadOptions, declared
from localspec.server.estimates import expected_context, fits_beside
from localspec.server.names import ModelNames, Preset, ServedModel, identity_of
from localspec.server.threads import in_thread, run_to_completion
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
        seconds *= -1 if text.startswith("-") else 1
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
    """It stays for `keep_alive` seconds after it was last `used`. One that is `leaving` takes no
    new requests. Its prompts are made one at a time, under `preparing`.

    `stamps` are those that its files had before the load, and `notices` what the load had to say.
    """

    model: Model
    file: LocalModel
    loading: Mapping[str, Any]
    keep_alive: float
    stamps: Mapping[Path, Stamp]
    notices: Sequence[str]
    has_lost_worker: Callable[[], bool]
    used: float = field(default_factory=time.time)
    users: int = 0
    leaving: bool = False
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.Task[None] | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        loading: Mapping[str, Any],
        keep_alive: float,
        stamps: Mapping[Path, Stamp],
    ) -> Self:
        details = details_of(model)
        file, notices = details.file, tuple(details.notices)
        return cls(model, file, loading, keep_alive, stamps, notices, details.has_lost_worker)


class ModelPool:
    """Belongs to the event loop. Models are loaded and unloaded one at a time, in order.

    The keywords in `loading` win over a preset's, and those over the `defaults`.
    """

    def __init__(
        self,
        names: ModelNames,
        loading: Mapping[str, Any],
        keep_alive: float,
        defaults: Mapping[str, Any] = {},
    ) -> None:
        self.names = names
        usual = declared(LoadOptions)["parallel"].default
        self.parallel: int = {**defaults, **loading}.get("parallel", usual)
        self.loaded: list[PoolEntry] = []
        self._loading, self._keep_alive, self._defaults = loading, keep_alive, defaults
        self._changing = asyncio.Lock()

    @classmethod
    def of(cls, model: Model, presets: Mapping[str, Preset] = {}, preset: str = "") -> Self:
        """One model, which stays, and answers to any name with the defaults of `preset`."""
        details = details_of(model)
        only = ServedModel(model.name, details.file, presets.get(preset, Preset()))
        pool = cls(ModelNames(presets, only=only), {"parallel": details.parallel}, math.inf)
        pool.loaded.append(PoolEntry.of(model, {}, math.inf, {}))
        return pool

    async def find(self, name: str) -> ServedModel:
        """Editors that name no model get the one that was used last."""
        self._retire_changed()
        if not (name or self.names.only or self.names.default):
            writers = [each for each in self.loaded if not each.file.info.unfit]
            if last := max(writers, key=lambda each: each.used, default=None):
                return ServedModel(last.model.name, last.file, Preset(load=last.loading))
        return await in_thread(self.names.find, name)

    @contextlib.asynccontextmanager
    async def use(
        self, named: ServedModel, keep_alive: float | None = None
    ) -> AsyncIterator[PoolEntry]:
        loaded = self.present(named)
        if not loaded:
            async with self._changing:
                loaded = self.present(named) or await self._load(named)
        if loaded.expiry:
            loaded.expiry.cancel()
        loaded.users += 1
        loaded.used = time.time()
        if keep_alive is not None and not self.names.only:
            loaded.keep_alive = keep_alive
        try:
            yield loaded
        except (LoadError, DecodeError):
            # Its file has changed or its worker is lost, so the next request loads it anew.
            if not self.names.only:
                loaded.leaving = True
            raise
        finally:
            loaded.users -= 1
            self._rest(loaded)

    async def release(self, named: ServedModel) -> None:
        """Unloads it now, or else as soon as it is not in use."""
        if (loaded := self.present(named)) and not self.names.only:
            loaded.keep_alive = 0
            self._rest(loaded)
            if loaded.expiry and not loaded.users:
                await asyncio.wait([loaded.expiry])

    async def context_of(self, named: ServedModel) -> int:
        """What it can grow to if it is loaded, and otherwise what that is likely to be."""
        if loaded := self.present(named):
            return loaded.model.context
        return await in_thread(expected_context, named.file, self._loading_of(named))

    def close(self) -> None:
        """For when the loop has ended."""
        while self.loaded:
            self.loaded.pop().model.close()

    def present(self, named: ServedModel) -> PoolEntry | None:
        if self.names.only:
            return self.loaded[0]
        wanted = identity_of(named.file), self._loading_of(named)
        for each in self.loaded:
            if (identity_of(each.file), each.loading) == wanted and not each.leaving:
                return each
        return None

    def _loading_of(self, named: ServedModel) -> dict[str, Any]:
        return {**self._defaults, **named.preset.load, **self._loading}

    def _retire_changed(self) -> None:
        """A model whose files are replaced or removed ends its replies, and is then unloaded."""
        for loaded in self.loaded:
            if not loaded.leaving and any(_stamp(p) != s for p, s in loaded.stamps.items()):
                loaded.leaving = True
                self._rest(loaded)

    async def _load(self, named: ServedModel) -> PoolEntry:
        file, loading = named.file, self._loading_of(named)
        while self.loaded:
            others = [details_of(each.model) for each in self.loaded]
            if await in_thread(fits_beside, file, loading, others):
                break
            await self._unload(min(self.loaded, key=lambda each: (each.users > 0, each.used)))

        async def add() -> PoolEntry:
            name = file.path if file.origin == "path" else file.name
            stamps = {path: _stamp(path) for path in _files(file, loading)}
            model = await in_thread(lambda: load(name, **loading))
            loaded = PoolEntry.of(model, loading, self._keep_alive, stamps)
            log.info(f"Loaded {model.name} on {model.device}, for up to {model.context} tokens.")
            for notice in loaded.notices:
                log.info(notice)
            self.loaded.append(loaded)
            self._rest(loaded)  # Its client may have left.
            return loaded

        return await run_to_completion(add())

    def _rest(self, loaded: PoolEntry) -> None:
        if loaded.users:
            return
        loaded.used = time.time()
        loaded.idle.set()
        if loaded.expiry:
            loaded.expiry.cancel()
        if loaded.leaving or loaded.keep_alive < math.inf:
            loaded.expiry = asyncio.create_task(self._expire(loaded))

    async def _expire(self, loaded: PoolEntry) -> None:
        await asyncio.sleep(0 if loaded.leaving else loaded.keep_alive)
        async with self._changing:
            if loaded in self.loaded:
                await self._unload(loaded)

    async def _unload(self, loaded: PoolEntry) -> None:
        was_leaving, loaded.leaving = loaded.leaving, True
        try:
            while loaded.users:
                loaded.idle.clear()
                await loaded.idle.wait()
        except asyncio.CancelledError:
            loaded.leaving = was_leaving
            raise
        self.loaded.remove(loaded)
        await in_thread(loaded.model.close)
        log.info(f"Unloaded {loaded.model.name}.")


def _files(file: LocalModel, loading: Mapping[str, Any]) -> list[Path]:
    """Those that decide the model's answers. A draft's does not."""
    adapters = loading.get("lora")
    named = [*adapters] if isinstance(adapters, list | tuple) else [adapters]
    named.append(loading.get("projector"))
    return [*modelfile.parts(file.path), *(Path(os.path.expanduser(n)) for n in named if n)]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
