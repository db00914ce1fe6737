"""The record that `distill` keeps in a head's header, and the digest that ties it to its target."""

import contextlib
import dataclasses
import hashlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path

from localspec_registry.errors import ModelFileError
from localspec_registry.metadata import modelfile
from localspec_registry.metadata.header import read_header

KEY = "localspec.distill"
_STRING, _SAMPLE_BYTES = 8, 4096
# A smaller gain is within the noise of a timing.
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class DistillRecord:
    """How a head was made, and what it gains. Its fields are the keys of the JSON in its header.

    `weights` is the `weights_digest` of the model `target`. The head has seen `tokens` of that
    model's, which answered so many of the user's `prompts` and messages of their `chats`.
    `base` names the head that it started from, if any. `acceptance` is how often its first guess
    was right on held-out text, and `curve` has that share after each number of minutes. It decoded
    at `speedup` times the speed of the draft `rival`, or of lookup if that is empty.
    """

    target: str
    weights: str
    minutes: float
    tokens: int
    prompts: int
    chats: int
    base: str
    acceptance: float
    curve: list[list[float]]
    rival: str
    speedup: float

    @property
    def wins(self) -> bool:
        return self.speedup >= _LEAST_GAIN

    @property
    def verdict(self) -> str:
        return f"it decoded at {self.speedup:.2f} times the speed of {self.rival or 'lookup'}"

    @property
    def sources(self) -> str:
        """What it has seen, in words."""
        counts = {"prompts": self.prompts, "chats": self.chats}
        own = " and ".join(f"{n:,} replies to your {what}" for what, n in counts.items() if n)
        return f"{self.tokens:,} tokens, with {own or 'none of your prompts or chats'}"

    def stored_key(self) -> dict[str, bytes]:
        """The header's entry, as `gguf_copy.write` takes it."""
        key, text = KEY.encode(), json.dumps({"version": 1, **vars(self)}).encode()
        layout = f"<Q{len(key)}sIQ{len(text)}s"
        return {KEY: struct.pack(layout, len(key), key, _STRING, len(text), text)}


@dataclass(frozen=True)
class _CachedText:
    text: str


def record_of(head: Path) -> DistillRecord | None:
    """A head from anywhere else has none."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        stored = json.loads(_RECORDS.get(head).text)
        fields = {field.name: stored[field.name] for field in dataclasses.fields(DistillRecord)}
        if all(isinstance(fields[name], int | float) for name in _NUMBERS):
            return DistillRecord(**fields)
    return None


def weights_digest(model: Path) -> str:
    """A digest of the start of every tensor. It tells fine-tunes apart, under any file name."""
    return _DIGESTS.get(model).text


def _digest(model: Path) -> _CachedText:
    digest = hashlib.sha256()
    try:
        for part, header in zip(modelfile.parts(model), modelfile.headers_of(model), strict=True):
            with part.open("rb") as file:
                for tensor in header.tensors:
                    file.seek(header.data_start + tensor.offset)
                    digest.update(file.read(min(tensor.size, _SAMPLE_BYTES)))
    except OSError as error:
        raise ModelFileError(f"Cannot read {model}: {error.strerror}. Check the file.") from error
    return _CachedText(digest.hexdigest()[:16])


_NUMBERS = ("minutes", "tokens", "prompts", "chats", "acceptance", "speedup")
_DIGESTS = modelfile.HeaderCache("weights", _CachedText, _digest)
_RECORDS = modelfile.HeaderCache(
    "distilled", _CachedText, lambda path: _CachedText(read_header(path).text(KEY))
)
