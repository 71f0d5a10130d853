CREATE TABLE silences (
    id TEXT PRIMARY KEY,
    -- When it expires, or was ended.
    until_ns INTEGER NOT NULL,
    -- Whether the engine has been told of it as it now is.
    told INTEGER NOT NULL,
    -- A Silence message.
    record BLOB NOT NULL
)
