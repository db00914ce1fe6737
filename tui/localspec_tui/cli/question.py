"""Makes the message that `run` sends, from its words, its files and the piped input."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from localspec.api import internal
from localspec_tui.chat import attachments
from localspec_tui.chat.message import Attachment, Message
from localspec_tui.cli.output import tell


def question(
    words: Sequence[str],
    files: Sequence[Path],
    stdin: internal.Document | None,
    raw: bool,
    passages: bool,
) -> Message:
    """The files come first, and the words last. Without words, a file's text is the prompt.

    For `passages` each file stays one, and so does piped input that comes with words.
    """
    typed, piped = " ".join(words), stdin.text if stdin else ""
    if raw:
        sources = (_text(internal.documents.read_file(path, web_pages=False)) for path in files)
        return Message(0, None, "user", "".join([*sources, piped, typed]))
    mentions = {word: path for word in words if (path := _mentioned(word))}
    paths = [*files, *(path for path in dict.fromkeys(mentions.values()) if path not in files)]
    attached = list(map(attach, paths))
    # A lone @FILE stands for the file, as --file does. Among other words it is also one of them.
    only_files = not typed or all(word[1:] and word in mentions for word in words)
    if passages and stdin and not only_files:
        attached, piped = [*attached, Attachment.of_file(stdin)], ""
    plain = [a for a in attached if only_files and not passages and [*a.texts] == [a.name]]
    parts = [*(each.texts[each.name] for each in plain), piped, "" if only_files else typed]
    text = "\n\n".join(part.strip("\n") for part in parts if part.strip())
    return Message(0, None, "user", text, attachments=[a for a in attached if a not in plain])


def attach(path: Path) -> Attachment:
    """A file, folder or image as the chat reads it; or a pipe, such as a shell's `<(command)`."""
    path = Path(os.path.expanduser(path))
    is_pipe = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    read_file = internal.documents.read_file
    attached = Attachment.of_file(read_file(path)) if is_pipe else attachments.attach(path)
    for notice in attached.notices:
        tell(notice)
    return attached


def piped_input() -> internal.Document | None:
    """All of stdin, if it has any text. A terminal is not read."""
    if sys.stdin.isatty():
        return None
    document = internal.documents.read_stream(sys.stdin.buffer, "The piped input")
    return document if _text(document) else None


def _text(document: internal.Document) -> str:
    for notice in document.notices:
        tell(notice)
    return document.text


def _mentioned(word: str) -> Path | None:
    """The path that a whole argument names after an @.

    Scripts put other people's text into quoted prompts, so an @ inside one reads no file.
    """
    if word.startswith("@") and word[1:] and os.path.exists(os.path.expanduser(word[1:])):
        return Path(word[1:])
    found = attachments.mentioned(word)
    if len(word.split()) > 1:
        if found:
            tell(f"@{found[0]} is inside quotes, so it is only text. To attach it, move it out.")
        return None
    if word.startswith("@") and word[1:] and not found:
        tell(f"{word:.200} names no file or folder, so it is only text.")
    return next(iter(found), None)
