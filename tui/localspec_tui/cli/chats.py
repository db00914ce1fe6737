"""`localspec chats`: lists, searches, prints and exports the saved chats."""

import os
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from localspec import OptionError
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import ChatSummary, History
from localspec_tui.cli import saved_chats
from localspec_tui.cli.output import print_json, print_table, say, tell
from localspec_tui.cli.parameters import AsJson
from localspec_tui.figures import count

_LISTED = 20
_ALL = 2**62


def chats(
    words: Annotated[list[str] | None, typer.Argument(help="Only chats with these words.")] = None,
    chat_id: Annotated[
        int | None, typer.Option("--chat", min=1, metavar="ID", help="Print or export this chat.")
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option("--export", help="A folder for all that match, or a file for --chat."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", min=1, max=_ALL, help=f"[default: a table has {_LISTED}]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the saved chats, the latest first. Search, print or export them."""
    if chat_id and (words or limit):
        raise typer.BadParameter("--chat chooses one chat. Give no words and no --limit with it.")
    searched, to = " ".join(words or ()), to and Path(os.path.expanduser(to))
    with saved_chats.opened() as history:
        if chat_id:
            _one(saved_chats.reopen(history, chat_id), to, as_json)
            return
        limit = limit or (_ALL if to or as_json else _LISTED)
        found = history.search(searched, limit + 1)
        if as_json and not to:
            print_json([_facts(each) for each in found[:limit]])
        elif not found:
            tell(_none_found(words or []))
        elif to:
            _export_all(history, found[:limit], to, as_json)
        else:
            _print_list(found[:limit])
            if len(found) > limit:
                tell(f"These are the latest {limit}. --limit shows more.")


def _none_found(words: Sequence[str]) -> str:
    """Other programs have subcommands, which here are only words to search for."""
    if not words:
        return "No chat has been saved yet."
    if words[0].isdigit() or words[0] in ("list", "ls", "search", "show", "export"):
        return (
            "No chat has those words. Without words all are listed, "
            "--chat ID prints one, and --export PATH exports."
        )
    return "No chat has those words."


def _print_list(found: Sequence[ChatSummary]) -> None:
    rows = [
        (each.id, f"{_time(each):%Y-%m-%d %H:%M}", each.title, _snippet(each)) for each in found
    ]
    print_table(("ID", "UPDATED", "TITLE", "MATCH" if any(row[-1] for row in rows) else ""), rows)


def _snippet(chat: ChatSummary) -> str:
    text = chat.snippet.starting_within(20).text if chat.snippet else ""
    return text if len(text) <= 60 else f"{text[:59]}…"


def _facts(chat: ChatSummary) -> dict[str, Any]:
    facts = {"id": chat.id, "title": chat.title, "updated": _time(chat).isoformat("T", "seconds")}
    return facts | {"snippet": chat.snippet and chat.snippet.text}


def _time(chat: ChatSummary) -> datetime:
    return datetime.fromtimestamp(chat.updated).astimezone()


def _one(chat: Chat, to: Path | None, as_json: bool) -> None:
    from localspec_tui.chat.export import export, exported

    if to is None:
        (say if sys.stdout.isatty() else print)(exported(chat, as_json))
        return
    if to.is_dir():
        to = _file_in(to, chat.id, chat.title, as_json)
    if as_json and to.suffix.lower() != ".json":
        raise typer.BadParameter("The file's name chooses the format. End it in .json.")
    export(chat, to)
    tell(f"Exported to {to}.")


def _export_all(
    history: History, found: Sequence[ChatSummary], folder: Path, as_json: bool
) -> None:
    """Writes nothing if one of the files exists."""
    from localspec_tui.chat.export import export

    if folder.suffix.lower() in (".md", ".json") and not folder.is_dir():
        raise typer.BadParameter("A file holds one chat. Choose it with --chat, or name a folder.")
    paths = {each.id: _file_in(folder, each.id, each.title, as_json) for each in found}
    if taken := next(filter(os.path.lexists, paths.values()), None):
        raise OptionError(f"{taken} exists, and an export replaces no file. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for chat_id, path in paths.items():
        export(Chat.reopen(history, chat_id), path)
    tell(f"Exported {count(len(paths), 'chat')} to {folder}.")


def _file_in(folder: Path, chat_id: int | None, title: str, as_json: bool) -> Path:
    from localspec_tui.chat.export import file_stem

    return folder / f"{chat_id}-{file_stem(title)}.{'json' if as_json else 'md'}"
