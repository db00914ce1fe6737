"""The chats' history, in SQLite. Each change is committed at once, as other windows make theirs.

The database has a rollback journal and no write-ahead log. So between commits its one file holds
every chat, however a window ends, and no log keeps old text.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from localspec.settings.values import ChatSettings
from localspec_registry import folders, private
from localspec_registry.errors import StorageError
from localspec_tui.chat.message import Attachment, Call, Message
from localspec_tui.chat.snippet import CLOSE, OPEN, Snippet

VERSION = 3
_APPLICATION_ID = 0x4C535043
_LISTED = 200
_WAIT_SECONDS = 5
# Enough for another window's read or commit, and too short to hold up the screen.
_MOMENT_MILLISECONDS = 25
_CHATS_EVER = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'chats'"
# The preference that holds the count of deleted chats at the last vacuum. Without it one is due.
_VACUUMED = "vacuumed"


@dataclass(frozen=True)
class ChatSummary:
    """A chat in a list. After a search, `snippet` is of its latest message that has the words."""

    id: int
    title: str
    updated: float
    snippet: Snippet | None = None


@dataclass(frozen=True)
class StoredChat:
    title: str
    model: str
    settings: ChatSettings
    leaf: int | None
    messages: list[Message]


def history_path() -> Path:
    return folders.data() / "chats.sqlite"


def deleted_chats(path: Path) -> set[int]:
    """The ids of all deleted chats, which are never used again. Any thread may call this."""
    try:
        with contextlib.closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", _WAIT_SECONDS, uri=True)
        ) as db:
            [(last,)] = db.execute(_CHATS_EVER)
            return set(range(1, last + 1)) - {id for (id,) in db.execute("SELECT id FROM chats")}
    except sqlite3.Error as error:
        raise StorageError(f"Cannot read {path}: {error}. Check the file.") from error


class History:
    """A connection to the history. `unsaved` says why some updates are waiting, if they are."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlasts the window."""
        self._path = path
        self.unsaved = ""
        self._waiting: dict[int, Message] = {}
        try:
            if path and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                private.touch(path)
            self._db = sqlite3.connect(path or ":memory:", timeout=_WAIT_SECONDS)
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"Cannot open {path}: {error}. Check its folder.") from error
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._db.close)
            self._prepare()
            on_failure.pop_all()

    def create(self, title: str, model: str, settings: ChatSettings) -> int:
        return self._insert(
            "INSERT INTO chats (title, model, settings, updated) VALUES (?, ?, ?, ?)",
            (title, model, json.dumps(asdict(settings)), time.time()),
        )

    def add(
        self, chat: int, parent: int | None, role: str, content: str, attached: Sequence[Attachment]
    ) -> Message:
        """The new message becomes the chat's leaf."""
        now = time.time()
        with self._transaction():
            added = self._db.execute(
                "INSERT INTO messages (chat, parent, role, content, attachments, created) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (chat, parent, role, content, _json(attached), now),
            ).lastrowid
            self._db.execute(
                "UPDATE chats SET leaf = ?, updated = ? WHERE id = ?", (added, now, chat)
            )
        assert added
        message = Message(added, parent, role, content, attachments=list(attached))
        message.stored = _compared(message)
        return message

    def update(self, message: Message) -> None:
        """Waits only a moment, and never fails: what cannot be written now is kept for `flush`."""
        self._waiting[message.id] = message
        self.flush()

    def flush(self, wait: bool = False) -> None:
        milliseconds = _WAIT_SECONDS * 1000 if wait else _MOMENT_MILLISECONDS
        self._run(f"PRAGMA busy_timeout = {milliseconds}")
        try:
            with self._transaction():
                self._db.execute("BEGIN IMMEDIATE")
                written = {message: self._write(message) for message in self._waiting.values()}
            for message, (row, stored) in written.items():
                message.id, message.stored = row, stored
            self.unsaved, self._waiting = "", {}
        except StorageError as error:
            self.unsaved = str(error)
        self._run(f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}")

    def configure(self, chat: int, settings: ChatSettings, names: Collection[str]) -> None:
        """Writes only the named settings, since another window may have changed the rest."""
        with self._transaction():
            self._db.execute("BEGIN IMMEDIATE")
            rows = self._db.execute("SELECT settings FROM chats WHERE id = ?", (chat,)).fetchall()
            for stored in (ChatSettings(**json.loads(text)) for (text,) in rows):
                merged = stored.with_those_of(settings, names)
                if stored.system not in ("", merged.system):
                    self._require_vacuum()
                self._db.execute(
                    "UPDATE chats SET settings = ? WHERE id = ?", (json.dumps(asdict(merged)), chat)
                )

    def set_leaf(self, chat: int, leaf: int | None) -> None:
        """The chat also becomes the latest. Without a leaf, its thread is empty."""
        self._run("UPDATE chats SET leaf = ?, updated = ? WHERE id = ?", (leaf, time.time(), chat))

    def set_title(self, chat: int, title: str) -> None:
        """Unlike `rename`, this leaves traces of the old title, which a message still holds."""
        self._run("UPDATE chats SET title = ? WHERE id = ?", (title, chat))

    def rename(self, chat: int, title: str) -> None:
        with self._transaction():
            self._db.execute("UPDATE chats SET title = ? WHERE id = ?", (title, chat))
            self._require_vacuum()
        self.erase_removed()

    def delete(self, chat: int) -> None:
        self._run("DELETE FROM chats WHERE id = ?", (chat,))
        self.erase_removed()

    def erase_removed(self) -> None:
        """Rewrites the search index and the file, if text has been removed since the last time.

        `secure_delete` is not enough: FTS5 keeps a deleted row's words until it merges their
        segments, and a page may hold stale copies of the cells that have moved to another.
        """
        [(deleted,)] = self._run(f"SELECT ({_CHATS_EVER}) - count(*) FROM chats")
        if self.preference(_VACUUMED) == str(deleted):
            return
        try:
            self._run("INSERT INTO search (search) VALUES ('rebuild')")
            self._run("VACUUM")
            self.prefer(_VACUUMED, str(deleted))
            self._run("PRAGMA wal_checkpoint(TRUNCATE)")  # Another program may have set a log.
        except StorageError as error:
            raise StorageError(
                f"The text is removed, but the file may hold traces until the chat ends or starts "
                f"again. {error}"
            ) from error

    def exists(self, chat: int) -> bool:
        return bool(self._run("SELECT 1 FROM chats WHERE id = ?", (chat,)))

    def load(self, chat: int) -> StoredChat:
        heads = self._run("SELECT title, model, settings, leaf FROM chats WHERE id = ?", (chat,))
        if not heads:
            raise StorageError("That chat has been deleted in another window. Choose another.")
        title, model, settings, leaf = heads[0]
        rows = self._run(
            "SELECT id, parent, role, content, reasoning, finish, usage, model, attachments, "
            "calls, notices FROM messages WHERE chat = ? ORDER BY id",
            (chat,),
        )
        messages = [self._waiting.get(row[0]) or _message(row) for row in rows]
        return StoredChat(title, model, ChatSettings(**json.loads(settings)), leaf, messages)

    def search(self, words: str = "", limit: int = _LISTED) -> list[ChatSummary]:
        """The latest chats whose title has the text, or one of whose messages has every word."""
        # Quoted, so that nothing the user types is query syntax.
        terms = " ".join(
            '"' + word.replace('"', '""') + '"*' for word in words.replace("\0", " ").split()
        )
        if not terms:
            latest = "SELECT id, title, updated FROM chats ORDER BY updated DESC LIMIT ?"
            return [ChatSummary(*row) for row in self._run(latest, (limit,))]
        rows = self._run(
            "SELECT id, title, updated, found FROM chats LEFT JOIN ("
            "  SELECT chat, max(id) AS found FROM messages"
            "  WHERE id IN (SELECT rowid FROM search WHERE search MATCH :terms) GROUP BY chat"
            ") ON chat = id WHERE found OR instr(lower(title), lower(:words)) "
            "ORDER BY updated DESC LIMIT :limit",
            {"words": words.strip(), "terms": terms, "limit": limit},
        )
        # The plus makes it one search, and not one for each message. FTS5's own `snippet` takes
        # time that grows with the square of a message's matches.
        marked = self._run(
            "SELECT id, role, highlight(search, 0, ?, ?) "
            "FROM search CROSS JOIN messages ON id = +search.rowid "
            "WHERE search MATCH ? AND +search.rowid IN (SELECT value FROM json_each(?))",
            (OPEN, CLOSE, terms, json.dumps([row[-1] for row in rows])),
        )
        snippets = {row[0]: Snippet.of(*row) for row in marked}
        return [ChatSummary(id, title, at, snippets.get(found)) for id, title, at, found in rows]

    def recent_prompts(self) -> list[str]:
        """The user's latest messages, the oldest first."""
        rows = self._run(
            "SELECT content FROM messages WHERE role = 'user' AND content != '' "
            "ORDER BY id DESC LIMIT 100"
        )
        return list(dict.fromkeys(content for (content,) in rows))[::-1]

    def preference(self, name: str) -> str | None:
        rows = self._run("SELECT value FROM preferences WHERE name = ?", (name,))
        return rows[0][0] if rows else None

    def prefer(self, name: str, value: str) -> None:
        self._run("INSERT OR REPLACE INTO preferences VALUES (?, ?)", (name, value))

    def close(self) -> None:
        """Makes a last try at what is unsaved, and at erasing."""
        with contextlib.closing(self._db), contextlib.suppress(StorageError):
            if self.unsaved:
                self.flush(wait=True)
            self.erase_removed()

    def _prepare(self) -> None:
        """Writes nothing until the file has proved to be empty, or ours and not newer."""
        [(version, owner, tables)] = self._run(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        )
        if version > VERSION:
            raise StorageError(f"{self._path} is from a newer localspec. Upgrade localspec.")
        if tables and owner != _APPLICATION_ID:
            raise StorageError(f"{self._path} is not a localspec history. Move it away.")
        if tables:
            self.search()
        if version < VERSION:
            self._migrate()
        for pragma in ("foreign_keys = ON", "secure_delete = ON"):
            self._run(f"PRAGMA {pragma}")
        # A file with a write-ahead log keeps it for as long as another program has it open.
        with contextlib.suppress(StorageError):
            self._run("PRAGMA journal_mode = DELETE")
        with contextlib.suppress(StorageError):
            self.erase_removed()

    def _write(self, message: Message) -> tuple[int, tuple[str, str, str]]:
        """Gives the message's row, and its new `stored`.

        If another window has changed the row, the message gets that of a new version.
        """
        row, ours = message.id, _compared(message)
        stored = self._db.execute(
            "SELECT content, reasoning, calls FROM messages WHERE id = ?", (row,)
        ).fetchone()
        if stored and stored != message.stored:
            if ours == message.stored:
                return row, ours
            copy = self._db.execute(
                "INSERT INTO messages (chat, parent, role, content, attachments, created) "
                "SELECT chat, parent, role, '', attachments, ? FROM messages WHERE id = ?",
                (time.time(), message.id),
            )
            row = copy.lastrowid or 0
            self._db.execute("UPDATE chats SET leaf = ? WHERE leaf = ?", (row, message.id))
        *_, calls = ours
        self._db.execute(
            "UPDATE messages SET content = :content, reasoning = :reasoning, finish = :finish, "
            "usage = :usage, model = :model, calls = :calls, notices = :notices WHERE id = :id",
            vars(message) | {"calls": calls, "notices": json.dumps(message.notices), "id": row},
        )
        self._db.execute(
            "UPDATE chats SET model = :model WHERE :model NOT IN ('', model) "
            "AND id = (SELECT chat FROM messages WHERE id = :id)",
            {"model": message.model, "id": row},
        )
        return row, ours

    def _require_vacuum(self) -> None:
        self._db.execute("DELETE FROM preferences WHERE name = ?", (_VACUUMED,))

    def _migrate(self) -> None:
        """In one transaction, so that a kill leaves the old version whole."""
        with self._transaction():
            self._db.execute("BEGIN IMMEDIATE")
            # Read again, as another window may have done the work meanwhile.
            [(version,)] = self._db.execute("PRAGMA user_version")
            for step in range(version + 1, VERSION + 1):
                script = (Path(__file__).with_name("schema") / f"{step}.sql").read_text("utf-8")
                statement = ""
                for line in script.splitlines(keepends=True):
                    if sqlite3.complete_statement(statement := statement + line):
                        self._db.execute(statement)
                        statement = ""
                self._db.execute(f"PRAGMA user_version = {step}")
            self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")

    def _insert(self, statement: str, values: tuple[object, ...]) -> int:
        with self._transaction():
            return self._db.execute(statement, values).lastrowid or 0

    def _run(self, statement: str, values: Any = ()) -> list[Any]:
        with self._transaction():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except (sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise StorageError(
                    f"Another program has locked {self._path}. Close it, and try again."
                ) from error
            raise StorageError(
                f"Cannot use the history in {self._path}: {error}. "
                "Check the disk; if the file is damaged, restore it or move it away."
            ) from error


def _json(items: Sequence[Attachment | Call]) -> str:
    return json.dumps([vars(item) for item in items])


def _compared(message: Message) -> tuple[str, str, str]:
    return message.content, message.reasoning, _json(message.calls)


def _message(row: Any) -> Message:
    *plain, attachments, calls, notices = row
    message = Message(*plain)
    message.stored = message.content, message.reasoning, calls
    message.notices = json.loads(notices)
    message.attachments = [Attachment(**each) for each in json.loads(attachments)]
    message.calls = [Call(**each) for each in json.loads(calls)]
    for call in message.calls:
        call.state = call.state.replace("running", "failed")
    return message
