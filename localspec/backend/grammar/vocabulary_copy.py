"""Copies a loaded vocabulary into the grammars' sandbox, which never opens the model's file."""

import codecs
import ctypes
import functools
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.model.tokenizer import SpecialToken, Tokenizer

_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4


@dataclass(frozen=True)
class TokenPieces:
    """A vocabulary as plain data: each token's bytes, and which tokens are special."""

    pieces: Sequence[bytes]
    specials: Sequence[SpecialToken]
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenPieces":
        number, pointer = ctypes.c_int32, ctypes.c_void_p
        arguments = pointer, number, pointer, number, number, ctypes.c_bool
        to_piece = native.bind_holding_gil("llama_token_to_piece", number, *arguments)
        buffer, pieces = ctypes.create_string_buffer(256), []
        with tokenizer.lock:
            vocabulary = tokenizer.require_open()
            for token in range(tokenizer.size):
                count = to_piece(vocabulary, token, buffer, len(buffer), 0, True)
                pieces.append(
                    ctypes.string_at(buffer, count) if count >= 0 else tokenizer.piece(token)
                )
        return cls(pieces, tokenizer.specials, tokenizer.end_tokens)


class VocabularyCopy:
    """The sandbox's copy of a vocabulary, in the forms that llguidance and llama.cpp take."""

    def __init__(self, source: TokenPieces) -> None:
        self.pieces, self.specials = source.pieces, source.specials
        self.end_tokens, self.size = source.end_tokens, len(source.pieces)
        self.for_llguidance = functools.lru_cache(2)(functools.partial(_for_llguidance, source))
        # For each token: 1 or 0, or -1 until it is first needed.
        self._is_partial_utf8 = np.full(self.size, -1, np.int8)

    def is_partial_utf8(self, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Which tokens are not whole characters, or hold a NUL."""
        for token in ids[self._is_partial_utf8[ids] < 0].tolist():
            self._is_partial_utf8[token] = utf8_remainder(self.pieces[token]) != b""
        return self._is_partial_utf8[ids] > 0

    @functools.cached_property
    def for_llama_cpp(self) -> tuple[Any, list[int]]:
        """A `llama_vocab`, and the tokens that are missing from it.

        llama.cpp makes one only from a file. Its RWKV type can spell any bytes, as escapes.
        """
        import gguf

        spellings, missing = self._spellings()
        types = [_NORMAL] * self.size
        for special in self.specials:
            types[special.token] = _CONTROL if special.control else _USER_DEFINED
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "vocabulary.gguf")
            writer = gguf.GGUFWriter(path, "llama")
            writer.add_tokenizer_model("rwkv")
            writer.add_token_list(spellings)
            writer.add_token_types(types)
            if self.end_tokens:
                writer.add_eos_token_id(min(self.end_tokens))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            model = native.load_on_cpu(path, vocab_only=True)
        if not model:
            raise ValueError(f"llama.cpp refuses the vocabulary ({native.last_error()})")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        return llama_cpp.llama_model_get_vocab(model), missing

    def _spellings(self) -> tuple[list[bytes], list[int]]:
        """A distinct spelling for each token, as llama.cpp needs, though a byte can have two."""
        specials = {special.token for special in self.specials}
        taken: dict[bytes, None] = {}
        missing = []
        for token, piece in enumerate(self.pieces):
            escaped = b"\\x" + piece.hex(" ").replace(" ", "\\x").encode()
            plain = piece.replace(b"\\", b"\\\\").replace(b"\0", b"\\x00")
            choices = (piece,) if token in specials else (escaped, plain)
            spelling = next((each for each in choices if piece and each not in taken), None)
            if spelling is None:
                missing.append(token)
            taken[spelling or b"[lacking %d]" % token] = None
        return list(taken), missing


class _LLGuidanceTokens:
    """The tokenizer that llguidance wraps. It encodes only to force tokens, which is turned off."""

    bos_token_id = None

    def __init__(self, source: TokenPieces, matched_by_id: frozenset[int]) -> None:
        self.tokens = list(source.pieces)
        self.special_token_ids = sorted(matched_by_id | source.end_tokens)
        self.eos_token_id = min(source.end_tokens)

    def __call__(self, text: bytes) -> list[int]:
        return []


def _for_llguidance(source: TokenPieces, matched_by_id: frozenset[int]) -> Any:
    """An `LLTokenizer`. The tokens `matched_by_id` match only where a grammar names them."""
    import llguidance

    wrapper = llguidance.TokenizerWrapper(_LLGuidanceTokens(source, matched_by_id))
    return llguidance.LLTokenizer(wrapper, eos_token=sorted(source.end_tokens))


def utf8_remainder(data: bytes) -> bytes | None:
    """The bytes of an incomplete last character, or None if llama.cpp would misread the data."""
    try:
        _, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    # Python waits for the third byte before it refuses a surrogate.
    return None if b"\0" in data or b"\xed\xa0" <= data[used:] < b"\xee" else data[used:]
