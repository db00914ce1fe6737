"""This module makes byte-level BPE vocabularies of any size."""

from collections.abc import Iterable

Token = tuple[str, int]
"""A token is its text and the number of its GGUF token type."""

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<pad>", "<sep>"]
EOS, BOS = 2, 3
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELLING = {b: chr(b) for b in _VISIBLE} | {b: chr(256 + i) for i, b in enumerate(_HIDDEN)}


def spelled(data: bytes) -> str:
    """Returns the bytes as a byte-level BPE vocabulary spells them."""
    return "".join(_SPELLING[byte] for byte in data)


def vocabulary(extra: Iterable[Token] = (), padding: int = 0) -> list[Token]:
    """Returns the control tokens, a token for each byte, one merge, and then the extras."""
    tokens = [(text, 3) for text in CONTROLS] + [(_SPELLING[byte], 1) for byte in range(256)]
    tokens += [("ĠĠ", 1), *extra]
    return tokens + [(f"[PAD{len(tokens) + i}]", 5) for i in range(padding)]


def large_vocabulary(size: int) -> list[Token]:
    return vocabulary((f"Ġw{i}", 1) for i in range(size - len(vocabulary())))


def byte_token(character: str) -> int:
    return len(CONTROLS) + ord(character)
