-- The anomalies that the receiver has last heard to be open.
CREATE TABLE unfinished (id TEXT PRIMARY KEY)
