-- The last few minutes of Envelope messages. AUTOINCREMENT never hands out an offset twice.
CREATE TABLE envelopes (offset INTEGER PRIMARY KEY AUTOINCREMENT, data BLOB NOT NULL);

CREATE TABLE checkpoint (only INTEGER PRIMARY KEY CHECK (only = 0), data BLOB NOT NULL)
