"""Converts between text and token ids."""

import ctypes
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.errors import ClosedError, LoadError

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


@dataclass(frozen=True)
class SpecialToken:
    """A token that is matched whole. llama.cpp matches those that are not `control` in any text."""

    token: int
    spelling: str
    control: bool
    strips_left: bool = False
    strips_right: bool = False


@dataclass(frozen=True)
class InfillTokens:
    """The tokens for filling in the middle. The last two are -1 where the model lacks them."""

    prefix: int
    suffix: int
    middle: int
    repository: int
    separator: int


def tokenize(vocabulary: Any, text: str, special: bool = False) -> list[int]:
    """Encodes text with a `llama_vocab` that no other thread can free meanwhile."""
    data = text.encode(errors="replace")
    capacity = len(data) + 8
    while True:
        ids = (llama_cpp.llama_token * capacity)()
        count = llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, capacity, False, special)
        if count >= 0:
            return ids[:count]
        capacity = -count


class Tokenizer:
    """A `llama_vocab` that any thread may use.

    Holding `lock` delays `close()`, after which the vocabulary's memory is gone.
    """

    def __init__(self, vocabulary: Any, path: Path) -> None:
        self._vocabulary, self.path = vocabulary, path
        self._own_model: Any = None
        self.lock = threading.RLock()
        self._pieces: dict[int, bytes] = {}
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.bos: int = llama_cpp.llama_vocab_bos(vocabulary)
        self.eos: int = llama_cpp.llama_vocab_eos(vocabulary)
        self.wants_bos = self.bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocabulary)
        self.specials = [
            SpecialToken(
                token=token,
                spelling=self.piece(token).decode(errors="replace"),
                control=bool(attributes & _CONTROL),
                strips_left=bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                strips_right=bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for token in range(self.size)
            if (attributes := llama_cpp.llama_vocab_get_attr(vocabulary, token)) & _SPECIAL
        ]
        candidates = {self.eos, *(special.token for special in self.specials)} - {-1}
        self.end_tokens = frozenset(
            token for token in candidates if llama_cpp.llama_vocab_is_eog(vocabulary, token)
        )
        parts = "pre", "suf", "mid", "rep", "sep"
        marks = [getattr(llama_cpp, f"llama_vocab_fim_{part}")(vocabulary) for part in parts]
        self.infill = InfillTokens(*marks) if min(marks[:3]) >= 0 else None
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocabulary, ctypes.byref(count))
        self.suppressed: list[int] = suppressed[: count.value] if count.value else []

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Adds no BOS. The spellings of control tokens are text unless `special` is set."""
        with self.lock:
            return tokenize(self.require_open(), text, special)

    def piece(self, token: int) -> bytes:
        """A token's bytes; a control token's are its spelling."""
        if (known := self._pieces.get(token)) is not None:
            return known
        if not 0 <= token < self.size:
            return b""
        capacity = 64
        with self.lock:
            vocabulary = self.require_open()
            while True:
                buffer = ctypes.create_string_buffer(capacity)
                count = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, capacity, 0, True)
                if count >= 0:
                    return self._pieces.setdefault(token, buffer.raw[:count])
                capacity = -count

    def detach(self) -> None:
        """Loads a vocabulary of its own from `path`, so that it can outlive the model's weights."""
        if self._own_model:
            return
        if not (model := native.load_on_cpu(self.path, vocab_only=True)):
            raise LoadError(f"Cannot read {self.path} again. Load the model anew.")
        with self.lock:
            self._own_model, self._vocabulary = model, llama_cpp.llama_model_get_vocab(model)

    def close(self) -> None:
        with self.lock:
            if self._own_model:
                llama_cpp.llama_model_free(self._own_model)
            self._own_model = self._vocabulary = None

    def require_open(self) -> Any:
        """Returns the `llama_vocab`, or raises `ClosedError`."""
        if self._vocabulary is None:
            raise ClosedError
        return self._vocabulary
