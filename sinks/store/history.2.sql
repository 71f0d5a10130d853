-- How many processes the node's agent sees and does not watch.
ALTER TABLE nodes ADD COLUMN unwatched INTEGER NOT NULL DEFAULT 0;
