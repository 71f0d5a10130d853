-- Running totals for Prometheus, and with that the names that have been let in. Stage '' is the requests.
CREATE TABLE series (
    service TEXT NOT NULL,
    stage TEXT NOT NULL,
    last_ns INTEGER NOT NULL,
    count INTEGER NOT NULL,
    errors INTEGER NOT NULL,
    own_s REAL NOT NULL,
    PRIMARY KEY (service, stage)
) WITHOUT ROWID;

-- ServiceWindow messages. Once a source has closed one, it is added to the row whose source is ''.
CREATE TABLE windows (
    service TEXT NOT NULL,
    start_ns INTEGER NOT NULL,
    source TEXT NOT NULL,
    revision INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (service, start_ns, source)
);
CREATE INDEX open_windows ON windows (service, source, start_ns) WHERE source != '';

-- A source's windows that start before this have been added up, and are not taken again.
CREATE TABLE closed (
    service TEXT NOT NULL,
    source TEXT NOT NULL,
    before_ns INTEGER NOT NULL,
    PRIMARY KEY (service, source)
) WITHOUT ROWID;

-- Waterfall messages.
CREATE TABLE requests (
    service TEXT NOT NULL,
    trace_id BLOB NOT NULL,
    start_ns INTEGER NOT NULL,
    duration_s REAL NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (trace_id, service)
);
CREATE INDEX requests_by_time ON requests (service, start_ns, duration_s);

-- The latest Reading message of each series.
CREATE TABLE readings (
    service TEXT NOT NULL,
    name TEXT NOT NULL,
    labels TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (service, name, labels)
);

-- What has changed since InfluxDB last got it: a window, or with start_ns 0, the service's readings.
CREATE TABLE unsent (
    change INTEGER PRIMARY KEY AUTOINCREMENT,
    service TEXT NOT NULL,
    start_ns INTEGER NOT NULL,
    UNIQUE (service, start_ns)
);

-- One row: a name for this file, so that each console reads the topic in a group of its own.
CREATE TABLE identity (id TEXT NOT NULL);
INSERT INTO identity VALUES (lower(hex(randomblob(8))))
