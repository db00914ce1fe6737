-- From version 2 to 3: which passages of the chat's files a reply was given.
-- An attachment may now also have `units`, which an older localspec would not know.
ALTER TABLE messages ADD COLUMN notices TEXT NOT NULL DEFAULT '[]'; -- JSON
