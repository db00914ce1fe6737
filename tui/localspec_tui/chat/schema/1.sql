-- Version 1 of chats.sqlite. Messages form a tree: an edit or a regenerated reply is a sibling of
-- the old message, and `leaf` ends the thread that the chat shows.
CREATE TABLE IF NOT EXISTS chats (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    title TEXT NOT NULL,
    model TEXT NOT NULL,
    settings TEXT NOT NULL, -- JSON: {"system": ..., "options": {...}}
    leaf INTEGER,
    updated REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS chats_by_time ON chats (updated);

CREATE TABLE IF NOT EXISTS messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
    parent INTEGER,
    role TEXT NOT NULL,
    content TEXT NOT NULL,
    reasoning TEXT NOT NULL DEFAULT '',
    finish TEXT NOT NULL DEFAULT '', -- empty in a reply that a crash cut off
    usage TEXT NOT NULL DEFAULT '',
    created REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS messages_by_chat ON messages (chat);

CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5 (
    content, content = messages, content_rowid = id, prefix = '1 2'
);
CREATE TRIGGER IF NOT EXISTS message_added AFTER INSERT ON messages BEGIN
    INSERT INTO search (rowid, content) VALUES (new.id, new.content);
END;
CREATE TRIGGER IF NOT EXISTS message_deleted AFTER DELETE ON messages BEGIN
    INSERT INTO search (search, rowid, content) VALUES ('delete', old.id, old.content);
END;
CREATE TRIGGER IF NOT EXISTS message_changed AFTER UPDATE OF content ON messages BEGIN
    INSERT INTO search (search, rowid, content) VALUES ('delete', old.id, old.content);
    INSERT INTO search (rowid, content) VALUES (new.id, new.content);
END;

CREATE TABLE IF NOT EXISTS preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
