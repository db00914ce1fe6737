-- From version 1 to 2: who wrote a reply, what is attached to a message, and its tool calls.
ALTER TABLE messages ADD COLUMN model TEXT NOT NULL DEFAULT '';
ALTER TABLE messages ADD COLUMN attachments TEXT NOT NULL DEFAULT '[]'; -- JSON
ALTER TABLE messages ADD COLUMN calls TEXT NOT NULL DEFAULT '[]'; -- JSON, with their results
