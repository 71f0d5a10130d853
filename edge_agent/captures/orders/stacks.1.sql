-- The stacks of one process over some seconds. Both blobs are JSON, and `stacks` is deflated.
CREATE TABLE slices (
    incarnation TEXT NOT NULL,
    from_utc_ns INTEGER NOT NULL,
    to_utc_ns INTEGER NOT NULL,
    rank BLOB NOT NULL,
    stacks BLOB NOT NULL
);
CREATE INDEX slices_by_end ON slices (to_utc_ns)
