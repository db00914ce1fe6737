"""Works out which part of a reply each token belongs to, for `Logprob.part`."""

import codecs
import collections
from dataclasses import dataclass, field

from localspec.events import Part, Reasoning, Text, ToolCallPiece


@dataclass(eq=False)
class _Token:
    """A generated token, with the part that it belongs to and those of its bytes in the answer."""

    piece: bytes
    part: Part = "markup"
    shown: bytearray = field(default_factory=bytearray)


class TokenParts:
    """Aligns the events of a reply with the tokens that produced them.

    llama.cpp's parser gives text without offsets, so each event's text is searched for in the
    decoded text that is not yet placed. Text that is skipped is markup, or a call if one has been
    seen.
    """

    def __init__(self, closing_tag: str) -> None:
        self._closing_tag = closing_tag
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tokens = collections.deque[_Token]()
        # The unplaced text; the bytes of each of its characters; those of a character to come.
        self._text = ""
        self._characters: list[list[tuple[_Token, int]]] = []
        self._partial: list[tuple[_Token, int]] = []
        self._last: Part | None = None

    def add(self, piece: bytes, skipped: bool) -> None:
        self._tokens.append(token := _Token(piece))
        for byte in b"" if skipped else piece:
            self._partial.append((token, byte))
            self._decode(bytes([byte]))

    def end(self) -> None:
        """Marks the end of the tokens. The bytes of an incomplete character become U+FFFD."""
        self._decode(b"", final=True)

    def place(self, event: object, withheld: int) -> None:
        """Assigns the event's text to tokens. It is not in the last `withheld` characters."""
        if isinstance(event, ToolCallPiece):
            self._last = "call"
        if not isinstance(event, Text | Reasoning):
            return
        part: Part = "text" if isinstance(event, Text) else "reasoning"
        text = event.text
        while text:
            start, length = self._find(text, part, withheld)
            self._skip(start)
            if length:
                self._assign(length, part)
            elif part == "text" and self._tokens:  # The parser's own, such as a line break.
                self._tokens[-1].part = part
                self._tokens[-1].shown += text[0].encode()
            text, self._last = text[length or 1 :], part

    def take(self, ended: bool) -> list[tuple[Part, bytes]]:
        """The part and the bytes of the next tokens, as far as those are settled.

        A token that is partly in the answer has only the bytes that are.
        """
        if ended:
            self._skip(len(self._text))
        unplaced = self._characters[0] if self._characters else self._partial
        settled: list[tuple[Part, bytes]] = []
        while self._tokens and not (unplaced and self._tokens[0] is unplaced[0][0]):
            token = self._tokens.popleft()
            settled.append((token.part, bytes(token.shown) or token.piece))
        return settled

    def _decode(self, data: bytes, final: bool = False) -> None:
        text = self._utf8.decode(data, final)
        used = len(self._partial) - len(self._utf8.getstate()[0])
        done, self._partial = self._partial[:used], self._partial[used:]
        # Several characters come at once where bytes prove invalid. All but the first have one.
        first = used - len(text) + 1
        self._characters += [done[:first], *([each] for each in done[first:])] if text else []
        self._text += text

    def _find(self, text: str, part: Part, withheld: int) -> tuple[int, int]:
        """The place and the length of the longest start of `text` that has been written.

        A part goes on where it stopped. Otherwise it follows markup, and so is the last match.
        """
        end = max(0, len(self._text) - withheld)
        for length in range(min(len(text), end), 0, -1):
            if self._last in (part, None) and self._text.startswith(text[:length]):
                return 0, length
            if (start := self._text.rfind(text[:length], 0, end)) >= 0:
                return start, length
        return 0, 0

    def _skip(self, length: int) -> None:
        if self._last != "call":
            self._assign(length, "markup")
            return
        before, tag, _ = self._text[:length].partition(self._closing_tag or "\0")
        markup = len(before + tag) if tag and not before.strip() else 0
        self._assign(markup, "markup")
        self._assign(length - markup, "call")

    def _assign(self, length: int, part: Part) -> None:
        for character in self._characters[:length]:
            for token, byte in character:
                if part == "text":
                    token.shown.append(byte)
                if part == "text" or token.part == "markup":
                    token.part = part
        self._text = self._text[length:]
        del self._characters[:length]
