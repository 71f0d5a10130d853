-- One row: a name for this file, so that each console reads the topics in a group of its own.
CREATE TABLE identity (id TEXT NOT NULL);
INSERT INTO identity VALUES (lower(hex(randomblob(8))));

-- In each table `record` is the protobuf message, the other columns repeat what lists are filtered and
-- ordered by, and `words` is the case-folded text that a search looks in.

-- The latest revision of each anomaly.
CREATE TABLE anomalies (
    id TEXT PRIMARY KEY,
    revision INTEGER NOT NULL,
    state TEXT NOT NULL,
    kind TEXT NOT NULL,
    severity TEXT NOT NULL,
    job TEXT NOT NULL,
    job_id TEXT NOT NULL,
    nodes TEXT NOT NULL, -- a JSON list
    words TEXT NOT NULL,
    step_share_ratio REAL NOT NULL,
    gpu_hours_lost REAL NOT NULL,
    time_ns INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX anomalies_by_time ON anomalies (time_ns);
CREATE INDEX anomalies_by_state ON anomalies (state, time_ns);
CREATE INDEX anomalies_by_job ON anomalies (job_id, state, step_share_ratio, gpu_hours_lost);

CREATE TABLE revisions (
    id TEXT NOT NULL,
    revision INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (id, revision)
);
CREATE TRIGGER forget_revisions AFTER DELETE ON anomalies BEGIN
    DELETE FROM revisions WHERE id = old.id;
END;

-- The latest Summary of each job and node.
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    ranks INTEGER NOT NULL,
    words TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    gpus INTEGER NOT NULL,
    gpus_in_use INTEGER NOT NULL,
    troubles TEXT NOT NULL, -- a JSON list of [collector, state, detail]
    words TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    record BLOB NOT NULL
);

-- Every rank waits for the slowest, so open anomalies overlap: the costliest one is the job's loss.
CREATE VIEW jobs_with_losses AS SELECT
    *,
    ranks * (
        SELECT coalesce(max(step_share_ratio), 0) FROM anomalies WHERE job_id = jobs.id AND state = 'open'
    ) AS gpus_losing,
    (SELECT total(gpu_hours_lost) FROM anomalies WHERE job_id = jobs.id) AS gpu_hours_lost
FROM jobs
