-- One summary: the figures of some members (ranks or devices) of one subject (a job or a node) at one time.
-- Ids rise with arrival, so the oldest are forgotten first.
CREATE TABLE frames (
    id INTEGER PRIMARY KEY,
    subject INTEGER NOT NULL, -- a hash of its kind and name
    time_s INTEGER NOT NULL,
    part INTEGER NOT NULL, -- its lowest rank
    peak REAL NOT NULL, -- how bad the moment was, to choose among moments
    layout INTEGER NOT NULL,
    stored_hour INTEGER NOT NULL
);
CREATE INDEX frames_by_subject ON frames (subject, time_s, part, peak);

-- The names of a frame's figures, members and nodes, as JSON. Frames stored in the same hour share them.
CREATE TABLE layouts (id INTEGER PRIMARY KEY, stored_hour INTEGER NOT NULL, names TEXT NOT NULL);

-- Some whole figures of a frame. The id is 256 times the frame's, plus the chunk's place in it.
CREATE TABLE chunks (id INTEGER PRIMARY KEY, packed BLOB NOT NULL)
