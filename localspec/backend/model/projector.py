"""Turns images into a model's input embeddings, through llama.cpp's mtmd."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.backend.ffi import devices, native
from localspec.backend.ffi.binding import llama_cpp, mtmd
from localspec.backend.ffi.layout import Device
from localspec.backend.model import preflight
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError, LoadError, OptionError
from localspec.interrupt import Interrupt, Interrupted

_TEXT = 0
_MAX_COMPUTE_BYTES = 1 << 30
_PLACEHOLDER_SIDE = 64


def memory_for(path: Path) -> int:
    """Estimates a projector's memory: its weights, and as much again to encode one image chunk.

    mtmd gives no sizes without loading the file.
    """
    try:
        size = path.stat().st_size
    except OSError:  # The first image says what is wrong.
        return 0
    return size + min(size, _MAX_COMPUTE_BYTES)


class ImageChunks:
    """One image as mtmd tokenizes it: image chunks, and the text tokens around them.

    `layout` has a list of tokens for each text chunk, and the numbers of KV cells and of positions
    for each image chunk.
    """

    def __init__(self, library: Any, handle: Any) -> None:
        # At exit the engine's thread may still be decoding them.
        weakref.finalize(self, library.mtmd_input_chunks_free, handle).atexit = False
        count = library.mtmd_input_chunks_size(handle)
        self.chunks = [library.mtmd_input_chunks_get(handle, index) for index in range(count)]
        self.layout: list[list[int] | tuple[int, int]] = []
        for chunk in self.chunks:
            size = ctypes.c_size_t(library.mtmd_input_chunk_get_n_tokens(chunk))
            if library.mtmd_input_chunk_get_type(chunk) == _TEXT:
                tokens = library.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(size))
                self.layout.append(tokens[: size.value])
            else:
                self.layout.append((size.value, library.mtmd_input_chunk_get_n_pos(chunk)))

    def remove_prefix(self, prefix: "ImageChunks") -> None:
        """mtmd joins the text that ends one image to the text that starts the next."""
        count, last = len(prefix.layout), prefix.layout[-1]
        if isinstance(last, list) and (own := self.layout[count - 1][len(last) :]):
            count -= 1
            self.layout[count] = list(own)
        del self.layout[:count], self.chunks[:count]


class Projector:
    """A multimodal projector, which is an `mtmd_context`.

    Any thread may call `tokenize`, but only the engine's may call `decode`. If `non_causal`, an
    image chunk's tokens all attend to each other, so it must fit in one forward pass.
    """

    def __init__(
        self,
        path: Path,
        weights: LlamaModel,
        gpu: Device | None,
        threads: int,
        interrupt: Interrupt,
    ) -> None:
        """Uses the `gpu` that was planned for it, unless that no longer has room."""
        self._mtmd = library = mtmd()
        library.mtmd_helper_log_set(native.log, None)
        self._path, self._weights = path, weights
        params = library.mtmd_context_params_default()
        params.use_gpu, params.print_timings, params.n_threads = False, False, threads
        preflight.check_loadable(weights.path, threads, interrupt, False, projector=path)
        if gpu and devices.describe(gpu.handle).free >= memory_for(path):
            params.use_gpu, params.device = True, gpu.handle
        should_continue = library.mtmd_progress_callback(lambda *_: not interrupt.is_set())
        params.progress_callback = should_continue
        with native.logged() as log:
            self._handle = library.mtmd_init_from_file(os.fsencode(path), weights.handle, params)
        if interrupt.is_set() and not self._handle:
            raise Interrupted
        if not self._handle:
            raise self._mismatch_error(native.last_error(log))
        if not library.mtmd_support_vision(self._handle):
            self.close()
            raise self._mismatch_error("it is for sound alone")
        self.non_causal: bool = library.mtmd_decode_use_non_causal(self._handle, None)

    def tokenize(self, width: int, height: int, rgb: bytes, images_before: int = 0) -> ImageChunks:
        """The image is given without the prompt, so that mtmd looks for its marker in no text.

        MiniCPM-V and Hunyuan are told each image's index, which mtmd finds only by counting. So
        placeholders, which have no pixels, stand for the images before it.
        """
        placeholders = [(_PLACEHOLDER_SIDE, _PLACEHOLDER_SIDE, None)] * images_before
        parts = self._chunks_of([*placeholders, (width, height, rgb)])
        if placeholders:
            parts.remove_prefix(self._chunks_of(placeholders))
        # mtmd gives -1 for a token that it wants and the vocabulary lacks.
        if any(min(part, default=0) < 0 for part in parts.layout):
            raise self._mismatch_error("the model lacks its tokens")
        return parts

    def decode(
        self, parts: ImageChunks, index: int, context: Any, seq_id: int, position: int
    ) -> None:
        n_batch, after = llama_cpp.llama_n_ubatch(context), llama_cpp.llama_pos()
        self._weights.file.require_unchanged()
        self._weights.connections.require_alive()
        with native.logged() as log:
            status = self._mtmd.mtmd_helper_eval_chunk_single(
                self._handle,
                context,
                parts.chunks[index],
                position,
                seq_id,
                n_batch,
                False,
                ctypes.byref(after),
            )
            llama_cpp.llama_synchronize(context)
        self._weights.require_completed(status, log)
        if status:
            raise DecodeError(
                f"llama.cpp failed to read an image (status {status}): {native.last_error(log)}. "
                "Try a smaller image, or fewer gpu_layers."
            )

    def close(self) -> None:
        self._mtmd.mtmd_free(self._handle)

    def _chunks_of(self, images: Sequence[tuple[int, int, bytes | None]]) -> ImageChunks:
        library, bitmaps = self._mtmd, []
        for width, height, rgb in images:
            data = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
            bitmaps.append(library.mtmd_bitmap_init(width, height, data))
        inputs = [ctypes.pointer(library.mtmd_input_part(None, bitmap)) for bitmap in bitmaps]
        given = (ctypes.POINTER(library.mtmd_input_part) * len(inputs))(*inputs)
        chunks = library.mtmd_input_chunks_init()
        with native.logged() as log:
            status = library.mtmd_tokenize_from_parts(
                self._handle, chunks, given, len(inputs), False
            )
        for bitmap in bitmaps:
            library.mtmd_bitmap_free(bitmap)
        parts = ImageChunks(library, chunks)
        if status:
            raise OptionError(
                f"{self._path.name} cannot read an image of {width}×{height} pixels: "
                f"{native.last_error(log)}. Try another size."
            )
        return parts

    def _mismatch_error(self, cause: str) -> LoadError:
        return LoadError(
            f"{self._path} cannot read images for {self._weights.path.name}: {cause}. "
            "Use the mmproj file that was published with this model."
        )
