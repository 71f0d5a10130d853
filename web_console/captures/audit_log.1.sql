CREATE TABLE actions (
    number INTEGER PRIMARY KEY,
    time_s REAL NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    capture_id TEXT NOT NULL,
    detail TEXT NOT NULL
)
