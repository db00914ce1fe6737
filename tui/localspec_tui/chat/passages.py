"""Replaces the files that a prompt has no room for with the passages that fit its last question.

Only that question has passages. So a chat about a long document grows by its own words alone, and
the next prompt differs from the start of that question on, where a hybrid model has a checkpoint.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import localspec
from localspec.api import internal
from localspec_tui.chat import prompts
from localspec_tui.chat.message import Message

Mode = Literal["auto", "on", "off"]
MODES: dict[Mode, str] = {
    "auto": "files are searched if they do not fit the context",
    "on": "all long files are searched",
    "off": "the model gets whole files",
}
Progress = Callable[[int, int], object]


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a caller who shows none."""


@dataclass(frozen=True)
class Passages:
    """The `text` that goes before a question, and the `notices` that say what it has."""

    text: str = ""
    notices: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        model: "localspec.Model",
        documents: Sequence[internal.Document],
        questions: Sequence[str],
        progress: Progress = no_progress,
        earlier: Collection[internal.Document] = (),
    ) -> "Passages":
        """The `earlier` documents came with other questions, so even a whole one is named."""
        files = internal.attached_files
        excerpts, notices = files.choose_passages(model, documents, questions, progress)
        texts = (files.framed(e.document.name, e.text, bool(e.places)) for e in excerpts)
        notices += files.described(documents, excerpts)
        if again := [e.document for e in excerpts if not e.places and e.document in earlier]:
            notices.append(f"The model got {files.names_text(again)} again with this question.")
        return cls("\n\n".join(texts), tuple(notices))


class PassageChooser:
    """Decides which messages' files are searched. It blocks, so the chat's model thread runs it.

    With `auto` they are those that the prompt would lose, and with `on` also all that are longer
    than their passages would be.
    """

    def __init__(self, mode: Mode = "auto") -> None:
        self.mode = mode
        # Each round of tool calls asks again, and should get the same prompt.
        self._last: tuple[object, Passages] = (None, Passages())

    def arrange(
        self,
        model: "localspec.Model",
        messages: list[Message],
        options: dict[str, Any],
        progress: Progress | None,
    ) -> tuple[list[Message], tuple[str, ...]]:
        """A message for each one given, and the notices. Without `progress` nothing is searched."""
        with_files = [message for message in messages if message.documents]
        if self.mode == "off" or not with_files:
            return messages, ()
        files = internal.attached_files
        most = min(model.context, files.MAX_PASSAGE_TOKENS) if self.mode == "on" else model.context
        searched = [each for each in with_files if not files.fit(model, each.documents, most)]
        questions = [message for message in messages if message.role == "user"]
        while True:
            found = self._search(model, searched, questions, progress) if progress else Passages()
            arranged = [_without_files(each) if each in searched else each for each in messages]
            if found.text:
                at, asked = messages.index(questions[-1]), questions[-1]
                kept = [a for a in asked.attachments if a.image or asked not in searched]
                content = "\n\n".join(filter(None, [found.text, asked.content]))
                arranged[at] = replace(asked, content=content, attachments=kept)
            whole = [each for each in with_files if each not in searched]
            dropped = messages[: _count_dropped(model, arranged, options)] if whole else []
            if not (lost := [each for each in whole if each in dropped]):
                return arranged, found.notices
            searched = [each for each in with_files if each in searched or each in lost]

    def _search(
        self,
        model: "localspec.Model",
        searched: list[Message],
        questions: list[Message],
        progress: Progress,
    ) -> Passages:
        if not searched:
            return Passages()
        documents = list(dict.fromkeys(each for m in searched for each in m.documents))
        # "And when was that?" means nothing without the question before it.
        asked = questions[-1:] if questions[-1] in searched else questions[:-3:-1]
        texts = [message.content for message in asked]
        earlier = set(documents).difference(questions[-1].documents)
        if (key := (model.name, model.context, documents, texts, earlier)) != self._last[0]:
            self._last = key, Passages.of(model, documents, texts, progress, earlier)
        return self._last[1]


def _without_files(message: Message) -> Message:
    names = [f"[File: {each.name}, {each.summary}]" for each in message.attachments if each.texts]
    content = "\n\n".join(filter(None, [*names, message.content]))
    return replace(
        message, content=content, attachments=[a for a in message.attachments if a.image]
    )


def _count_dropped(
    model: "localspec.Model", messages: list[Message], options: dict[str, Any]
) -> int:
    """How many of the first messages the context has no room for."""
    try:
        prompt = prompts.prompt_for(model, messages, sending=False)
        reply = prompts.prefill(model, prompt, None, options)
    except localspec.ContextError:
        return len(messages)
    except localspec.LocalspecError:  # The request itself will report it.
        return 0
    reply.cancel()
    last = prompts.last_dropped(messages, reply.dropped)
    return messages.index(last) + 1 if last else 0
