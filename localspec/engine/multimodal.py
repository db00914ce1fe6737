"""Turns a message's image into ids of a prompt, which `backend/image_chunks.py` describes."""

import functools
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.backend import image_chunks
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi.layout import Device
from localspec.backend.model.file_watch import ModelFileWatch
from localspec.backend.model.projector import ImageChunks, Projector
from localspec.engine.thread import run_interruptible
from localspec.errors import ClosedError, OptionError
from localspec.interrupt import Interrupt
from localspec.text.input import images

# A chat sends all its images with each turn, and layouts are small. Chunks take tens of megabytes.
_KEPT_LAYOUTS, _KEPT_PARTS = 256, 2
_SHRINKING, _MOST_SHRINKS = 0.75, 8


@dataclass(frozen=True)
class _EncodedImage:
    """The `layout` of an image's parts, at `scale` times its size."""

    scale: float
    layout: list[list[int] | tuple[int, int]]


class MultiModalProcessor:
    """Encodes images for any thread. The projector is loaded for the first one, or by `open`.

    `context` gives the target's present context, `limit` the size that it can grow to, and `gpu`
    the projector's place. Holding `lock` keeps other threads off the target's weights.
    """

    def __init__(
        self,
        path: Path | None,
        name: str,
        context: Callable[[], LlamaContext],
        limit: Callable[[], int],
        gpu: Callable[[], Device | None],
    ) -> None:
        self.available = path is not None
        self._path, self._name, self._context, self._limit = path, name, context, limit
        self._gpu = gpu
        self._projector: Projector | None = None
        self._identity, self._closed = "", False
        self._seen: dict[str, _EncodedImage] = {}
        self._parts: dict[str, ImageChunks] = {}
        self.lock = threading.Lock()

    def is_loaded(self) -> bool:
        return self._projector is not None

    def open(self, interrupt: Interrupt) -> Projector:
        if self._closed:
            raise ClosedError
        if not self._path:
            raise OptionError(
                f"{self._name} has no projector, so it cannot read images. Choose a vision model, "
                "or name its mmproj file as the projector."
            )
        if not self._projector:
            (file := ModelFileWatch(self._path)).close()
            weights, threads = self._context().weights, self._context().settings.threads
            self._identity = file.identity
            self._projector = Projector(self._path, weights, self._gpu(), threads, interrupt)
        return self._projector

    def encode(self, image: bytes, before: int = 0) -> list[int]:
        """`before` counts the prompt's earlier images, which some projectors are told."""
        digest = f"{hashlib.sha256(image).hexdigest()}-{before}"
        with self.lock:
            seen = self._seen.pop(digest, None) or run_interruptible(
                functools.partial(self._fit, image, digest, before)
            )
            _remember(self._seen, digest, seen, _KEPT_LAYOUTS)
        ids: list[int] = []
        for index, part in enumerate(seen.layout):
            if isinstance(part, tuple):
                key = hashlib.sha256(repr((self._identity, digest, seen.scale, index)).encode())
                read = functools.partial(self._read, image, digest, before, seen.scale, index)
                part = image_chunks.ids_of(key.digest()[:16], *part, read)
            ids += part
        return ids

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._parts.clear()
            self.unload()

    def unload(self) -> None:
        """With the lock held, before the target's weights are freed."""
        if self._projector:
            self._projector.close()
            self._projector = None

    def _fit(self, image: bytes, digest: str, before: int, interrupt: Interrupt) -> _EncodedImage:
        """Scales it down while it takes over half the context, if that gives fewer cells."""
        projector, limit = self.open(interrupt), self._limit()
        most = self._context().batch if projector.non_causal else limit
        best: tuple[int, float, ImageChunks] | None = None
        for scale in (_SHRINKING**times for times in range(_MOST_SHRINKS + 1)):
            parts = projector.tokenize(*images.pixels(image, scale), before)
            sizes = [part[0] for part in parts.layout if isinstance(part, tuple)]
            if not best or sum(sizes) < best[0]:
                best = sum(sizes), scale, parts
            if interrupt.is_set() or (2 * sum(sizes) <= limit and max(sizes) <= most):
                break
        assert best
        _remember(self._parts, digest, best[2], _KEPT_PARTS)
        return _EncodedImage(best[1], best[2].layout)

    def _read(
        self, image: bytes, digest: str, before: int, scale: float, index: int, *where: Any
    ) -> None:
        """Prefills one chunk of an image. This runs on the engine's thread."""
        if not self._projector:
            with self.lock:
                self.open(Interrupt())
        assert self._projector
        if not (parts := self._parts.get(digest)):
            parts = self._projector.tokenize(*images.pixels(image, scale), before)
            with self.lock:
                _remember(self._parts, digest, parts, _KEPT_PARTS)
        self._projector.decode(parts, index, *where)


def _remember(kept: dict[str, Any], key: str, value: object, most: int) -> None:
    kept[key] = value
    if len(kept) > most:
        del kept[next(iter(kept))]
