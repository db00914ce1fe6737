"""The models in memory: loaded on demand, kept while they fit, and never unloaded in use."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from localspec.api.entry import load
from localspec.api.model import Model
from localspec.api.residence import Residence, fits_beside, residence_of
from localspec.errors import DecodeError, LoadError, OptionError
from localspec.options import LoadOptions, declared
from localspec.server.names import Named, Names, Preset
from localspec.server.patience import in_thread, to_the_end

log = logging.getLogger(__name__)
_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d{1,12}(?:\.\d+)?)(ms|s|m|h)"
_USUAL_CONTEXT = 8192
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


@dataclass(eq=False)
class Loaded:
    """It stays for `keep_alive` seconds after it was last `used`. One that is `leaving` takes no
    new requests. Its prompts are made one at a time, under `preparing`.
    """

    model: Model
    residence: Residence
    loading: Mapping[str, Any]
    keep_alive: float
    used: float = field(default_factory=time.time)
    users: int = 0
    leaving: bool = False
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.Task[None] | None = None


class Pool:
    """Belongs to the event loop. Models are loaded and unloaded one at a time, in order."""

    def __init__(self, names: Names, loading: Mapping[str, Any], keep_alive: float) -> None:
        self.names = names
        self.parallel: int = loading.get("parallel", declared(LoadOptions)["parallel"].default)
        self.loaded: list[Loaded] = []
        self._loading, self._keep_alive = loading, keep_alive
        self._changing = asyncio.Lock()

    @classmethod
    def of(cls, model: Model, presets: Mapping[str, Preset] = {}, preset: str = "") -> Self:
        """One model, which stays, and answers to any name with the defaults of `preset`."""
        residence = residence_of(model)
        only = Named(model.name, residence.file, presets.get(preset, Preset()))
        pool = cls(Names(presets, only=only), {"parallel": residence.parallel}, math.inf)
        pool.loaded.append(Loaded(model, residence, {}, math.inf))
        return pool

    async def find(self, name: str) -> Named:
        """Editors that name no model get the one that was used last."""
        if not (name or self.names.only or self.names.default):
            writers = [each for each in self.loaded if not each.residence.file.facts.unfit]
            if last := max(writers, key=lambda each: each.used, default=None):
                return Named(last.model.name, last.residence.file, Preset(load=last.loading))
        return await in_thread(self.names.find, name)

    @contextlib.asynccontextmanager
    async def use(self, named: Named, keep_alive: float | None = None) -> AsyncIterator[Loaded]:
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

    async def release(self, named: Named) -> None:
        """Unloads it now, or else as soon as it is not in use."""
        if (loaded := self.present(named)) and not self.names.only:
            loaded.keep_alive = 0
            self._rest(loaded)
            if loaded.expiry and not loaded.users:
                await asyncio.wait([loaded.expiry])

    def context_of(self, named: Named) -> int:
        """What it has if it is loaded, and otherwise what it can be expected to get."""
        if loaded := self.present(named):
            return loaded.model.context
        asked = self._loading_of(named).get("context")
        usual = min(named.file.facts.trained_context or _USUAL_CONTEXT, _USUAL_CONTEXT)
        return asked if isinstance(asked, int) else usual

    def close(self) -> None:
        """For when the loop has ended."""
        while self.loaded:
            self.loaded.pop().model.close()

    def present(self, named: Named) -> Loaded | None:
        if self.names.only:
            return self.loaded[0]
        wanted = named.file.path, named.file.facts, self._loading_of(named)
        for each in self.loaded:
            file = each.residence.file
            if (file.path, file.facts, each.loading) == wanted and not each.leaving:
                return each
        return None

    def _loading_of(self, named: Named) -> dict[str, Any]:
        """The server's flags win over a preset's."""
        return {**named.preset.load, **self._loading}

    async def _load(self, named: Named) -> Loaded:
        file, loading = named.file, self._loading_of(named)
        while self.loaded:
            others = [each.residence for each in self.loaded]
            if await in_thread(fits_beside, file, loading, others):
                break
            await self._unload(min(self.loaded, key=lambda each: (each.users > 0, each.used)))

        async def add() -> Loaded:
            name = file.path if file.origin == "path" else file.name
            model = await in_thread(lambda: load(name, **loading))
            loaded = Loaded(model, residence_of(model), loading, self._keep_alive)
            log.info(f"Loaded {model.name} on {model.device}, for {model.context} tokens.")
            for notice in loaded.residence.notices:
                log.info(notice)
            self.loaded.append(loaded)
            self._rest(loaded)  # Its client may have left.
            return loaded

        return await to_the_end(add())

    def _rest(self, loaded: Loaded) -> None:
        if loaded.users:
            return
        loaded.used = time.time()
        loaded.idle.set()
        if loaded.expiry:
            loaded.expiry.cancel()
        if loaded.leaving or loaded.keep_alive < math.inf:
            loaded.expiry = asyncio.create_task(self._expire(loaded))

    async def _expire(self, loaded: Loaded) -> None:
        await asyncio.sleep(0 if loaded.leaving else loaded.keep_alive)
        async with self._changing:
            if loaded in self.loaded:
                await self._unload(loaded)

    async def _unload(self, loaded: Loaded) -> None:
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
