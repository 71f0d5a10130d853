"""Code that the other packages share. None of it is public: it may change in any release.

assets/        CSS and JavaScript for both the console's pages and the offline reports
captures/      a capture's request, record, target and orders
formats/       CSV tables, and the choice of a reader for a file
io/            reading files (gzip, text, pickles), and writing them atomically
kafka/         topics, brokers, the consumer and the partition host
metrics/       the definition of every exported metric
model/         batches, columns, limits, thresholds, kinds of anomaly, and rules that several parts apply
net/           HTTP and gRPC clients
security/      secrets, TLS, tokens and rights
spans/         OTLP traces and metrics of model servers
addresses.py   parsing HOST:PORT, and listening on it
backoff.py     retries with growing pauses
formatting.py  numbers, durations, sizes and lists for people
sock_diag.py   the kernel's information about TCP sockets
sqlite.py      opening and migrating SQLite files
versions.py    checking format versions, and parsing protobuf messages
"""
