"""The earlier prompts that Up and Down step through."""


class Recall:
    """`earlier` has the latest last. What the user types on the way is never dropped."""

    def __init__(self, earlier: list[str]) -> None:
        self._earlier = earlier
        self.steps_back = 0
        # By their steps back: the new message, and the prompts that have been changed.
        self._typed: dict[int, str] = {}

    def step(self, back: int, shown: str) -> str | None:
        """The text that replaces the one shown, or None at either end."""
        if not 0 <= self.steps_back + back <= len(self._earlier):
            return None
        self._typed.pop(self.steps_back, None)
        if not self.is_unchanged(shown):
            self._typed[self.steps_back] = shown
        self.steps_back += back
        if self.steps_back in self._typed:
            return self._typed[self.steps_back]
        return self._earlier[-self.steps_back]

    def is_unchanged(self, shown: str) -> bool:
        """Whether this is a recalled prompt, as it was sent."""
        return bool(self.steps_back) and shown == self._earlier[-self.steps_back]

    def add(self, sent: str) -> None:
        """Starts again at a new message. The texts that were left on the way can be recalled."""
        self._typed.pop(self.steps_back, None)
        texts = [*self._earlier, *reversed(self._typed.values()), sent]
        self._earlier = [text for text in dict.fromkeys(reversed(texts)) if text][::-1]
        self.steps_back, self._typed = 0, {}

    def keep_only(self, earlier: list[str], shown: str) -> str:
        """Forgets the other prompts, with the changes to them, and gives the text to show now."""
        if not self.is_unchanged(shown):
            self._typed[self.steps_back] = shown
        kept = {n: text for n, text in self._typed.items() if not n or self._earlier[-n] in earlier}
        shown = kept.pop(self.steps_back if self.steps_back in kept else 0)
        self._earlier = [*earlier, *filter(None, kept.values())]
        self.steps_back, self._typed = 0, {}
        return shown
