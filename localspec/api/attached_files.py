"""The files that go with a question: all of their text, or the passages that fit it.

This runs on the caller's side, and needs only public members of a model.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from localspec.errors import ContextError, OptionError
from localspec.text.documents import folders, reader, selection
from localspec.text.documents.document import Document
from localspec.text.documents.passages import Excerpt
from localspec.text.files import fenced
from localspec.text.input import images
from localspec.text.input.messages import IMAGE, Message, with_images

Files = Sequence[str | os.PathLike[str] | bytes]
# More would make each question slow on a laptop's processor, and distract a small model.
MAX_PASSAGE_TOKENS = 3000
_MOST_NAMED = 12


class TokenCounter(Protocol):
    """What choosing passages needs of a `Model`."""

    @property
    def context(self) -> int: ...

    def tokenize(self, text: str) -> list[int]: ...


@dataclass(frozen=True)
class AttachedFiles:
    """Messages with the files' text before the user's last one, and what to tell the user."""

    messages: list[Message]
    notices: Sequence[str] = ()
    advice: str = ""

    @classmethod
    def of(
        cls, model: TokenCounter, messages: list[Message], files: Files | None, passages: bool
    ) -> "AttachedFiles":
        if not isinstance(passages, bool):
            raise OptionError(f"passages must be true or false, not {passages!r:.60}.")
        documents, pictures, notices = _read(() if files is None else files)
        messages = with_images(messages, pictures)
        if not documents:
            return cls(messages)
        if not (own := [at for at, message in enumerate(messages) if message.role == "user"]):
            raise OptionError("Files go with a user's message, and there is none. Add one.")
        last, advice = messages[own[-1]], ""
        question = last.content.replace(IMAGE, "")
        if passages:
            excerpts, told = choose_passages(model, documents, [question])
            notices += [*told, *described(documents, excerpts)]
            texts = [framed(e.document.name, e.text, bool(e.places)) for e in excerpts]
        else:
            texts = [document.fenced() for document in documents]
            advice = "With passages=True the model gets only the parts of the files that fit."
        parts = (*(text.replace(IMAGE, "\ufffd") for text in texts), last.content)
        last = replace(last, content="\n\n".join(filter(None, parts)))
        return cls([*messages[: own[-1]], last, *messages[own[-1] + 1 :]], notices, advice)


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    """Adds a sentence to the error for a prompt that is larger than the context."""
    try:
        yield
    except ContextError as error:
        error.args = (f"{error} {advice}".rstrip(),)
        raise


def choose_passages(
    model: TokenCounter,
    documents: Sequence[Document],
    questions: Sequence[str],
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> tuple[list[Excerpt], list[str]]:
    """The excerpts for the first of the questions, and any notices about the search."""
    from localspec.api.semantic_search import SemanticSearch

    context, search = model.context, SemanticSearch(questions[0], progress)
    room = context - len(model.tokenize(questions[0]))
    budget = min(MAX_PASSAGE_TOKENS, room // 2)
    excerpts = selection.select(documents, questions, budget, _counter(model), search.rank)
    if not excerpts:
        raise OptionError(
            f"A context of {context} tokens has no room for a passage beside this question. "
            "Shorten the question, or use a larger context."
        )
    return excerpts, search.notices


def fit(model: TokenCounter, documents: Sequence[Document], tokens: int) -> bool:
    return selection.fit(documents, tokens, _counter(model))


def framed(name: str, text: str, is_part: bool) -> str:
    """The model is told when it has only a part, so that it does not take that for the whole."""
    return fenced(f"Passages from {name}" if is_part else name, text)


def described(documents: Sequence[Document], excerpts: Sequence[Excerpt]) -> list[str]:
    """Sentences that say what the model got, unless that is everything."""
    sentences = [
        f"Of {each.document.name} ({each.document.length}) the model got only passages from "
        f"{each.places}."
        for each in excerpts
        if each.places
    ]
    used = {each.document for each in excerpts}
    if unused := [document for document in documents if document not in used]:
        sentences.append(f"The model got nothing of {names_text(unused)}.")
    return sentences


def names_text(documents: Sequence[Document]) -> str:
    more = f" and {len(documents) - _MOST_NAMED} more" if len(documents) > _MOST_NAMED else ""
    return ", ".join(document.name for document in documents[:_MOST_NAMED]) + more


def _counter(model: TokenCounter) -> selection.CountTokens:
    return lambda text: len(model.tokenize(text))


def _read(files: object) -> tuple[list[Document], list[bytes], list[str]]:
    """The documents, the images, and the notices."""
    kinds = str, os.PathLike, bytes
    if not (isinstance(files, list | tuple) and all(isinstance(each, kinds) for each in files)):
        raise OptionError(f"files must be a list of paths or bytes, not {files!r:.60}.")
    documents, pictures, notices = list[Document](), list[bytes](), list[str]()
    with reader.one_process():
        for number, file in enumerate(files, start=1):
            if images.is_image(file):
                pictures.append(images.read(file))
                continue
            if isinstance(file, bytes):
                document = reader.read_data(file, f"File {number}")
            elif "://" in str(file):
                raise OptionError(f"Files are never fetched. Download {file!s:.200} first.")
            elif os.path.isdir(path := os.path.expanduser(file)):
                folder = folders.read_folder(Path(path))
                documents += folder.documents
                notices += folder.notices
                continue
            else:
                document = reader.read_file(file)
            documents.append(document)
            notices += document.notices
    return documents, pictures, notices
