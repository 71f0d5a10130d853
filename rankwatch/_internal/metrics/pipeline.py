"""Metrics of the detectors' results, and of the pipeline's health."""

from rankwatch._internal.metrics.catalogue import measurement, section

_results = section("Results, from `processor` and `up`")
_gateway = section("The gateway, from `gateway` and `up`")
_processor = section("The processor, from `processor` and `up`")
_nodes = section("Agents, from `processor` and `up`")
_followers = section("Followers of the results, from the service that runs each")
_JOB = "workload job_id"
_ANOMALY = f"{_JOB} id kind severity silenced cluster namespace"

ANOMALY_OPEN = _results(
    "anomaly_open",
    f"{_ANOMALY} cause rank node",
    "1 for each culprit of an open anomaly. `rank` is empty when no rank is blamed.",
)
ANOMALY_SLOWDOWN = _results("anomaly_job_slowdown_ratio", _ANOMALY, "How much an open anomaly slows its job.")
ANOMALY_STEP_SHARE = _results(
    "anomaly_step_share_ratio", _ANOMALY, "The share of each step that it costs: 1 for a hang."
)
ANOMALY_GPU_HOURS = _results("anomaly_gpu_hours_lost", _ANOMALY, "GPU hours that it has cost so far.")
ANOMALY_GROWTH = _results("anomaly_growth_bytes_per_s", f"{_ANOMALY} pool", "How fast memory grows.")
ANOMALY_TIME_TO_OOM = _results(
    "anomaly_time_to_oom_s", f"{_ANOMALY} pool", "Time left until the pool is full, where its limit is known."
)
JOB_STATE = _results("job_state", f"{_JOB} state", "1 for the state that the job is in.")
JOB_STEP_TIME = _results("job_step_time_s", _JOB, "The job's recent time per step.")
JOB_STEPS = _results("job_steps_total", _JOB, "Steps seen since watching began.")
JOB_RANKS = _results("job_ranks", _JOB, "The job's world size, where known.")
JOB_RANKS_REPORTING = _results("job_ranks_reporting", _JOB, "Ranks that an agent reports on.")
JOB_RESTARTS = _results("job_restarts_total", _JOB, "Restarts seen since watching began.")
JOB_IRREGULAR_BATCHES = _results(
    "job_irregular_batches_total", f"{_JOB} reason", "Batches that were `late`, `repeated` or `missing`."
)
JOB_DROPPED_EVENTS = _results("job_dropped_events_total", _JOB, "Events that agents lost.")
JOB_CLOCK_ERROR = _results("job_clock_error_s", _JOB, "The largest clock error bound among the job's nodes.")
JOB_RANKS_OMITTED = _results(
    "job_ranks_omitted", _JOB, "Ranks that have no series because of the caps. Culprits come first."
)
RANK_FIGURE = _results("rank_<figure>", f"{_JOB} rank node", "The latest figure of a rank.")
DEVICE_FIGURE = _results(
    "device_<figure>", "node device device_kind", "The latest figure of a GPU or NIC port."
)
DEVICES_OMITTED = _results(
    "devices_omitted", "", "Devices that have no series because of the cap. Blamed nodes come first."
)
DEVICE_EVENTS = _results(
    "device_events_total",
    "node device event code",
    "Hardware faults: `xid` by its number, `ecc` or `gpu_lost`.",
)
COLLECTOR_STATE = _results(
    "collector_state",
    "node collector state",
    "1 for a collector's state: `ok`, `degraded`, `unavailable` or `failed`.",
)

NODE_DATA_AGE = _nodes(
    "node_data_age_s",
    "node",
    "The age of the node's newest own batch, which comes every 5 s. It stays for 6 hours of silence.",
)
SPOOL_BATCHES = _nodes("agent_spool_batches", "node", "Batches in the spool when the newest was made.")
SPOOL_BYTES = _nodes("agent_spool_bytes", "node", "The size of the batches in the spool.")
SPOOL_LIMIT = _nodes("agent_spool_limit_bytes", "node", "The size at which the spool drops its oldest.")
SPOOL_DROPPED = _nodes("agent_dropped_batches_total", "node", "Batches that the spool had to drop.")

GATEWAY_STREAMS = _gateway("gateway_streams", "", "Agents that are connected.")
GATEWAY_BATCHES = _gateway(
    "gateway_batches_total",
    "outcome",
    "Batches that were `stored`, `rejected` as malformed, or `deferred` because the store was down.",
)
GATEWAY_LIMITED = _gateway(
    "gateway_limited_total",
    "limit",
    "Batches that were rejected, and streams that were ended, for going past a [limit](limits.md).",
)
GATEWAY_PENDING = _gateway("gateway_pending_bytes", "", "Size of the batches not yet answered.")

PROCESSOR_BATCHES = _processor(
    "processor_batches_total", "outcome", "Batches that the engine `processed`, or `rejected`."
)
PROCESSOR_LAG = _processor("processor_lag_messages", "", "Unread messages in this processor's partitions.")
PROCESSOR_LAG_TIME = _processor("processor_lag_s", "", "How long the oldest unread message has waited.")
PROCESSOR_PARTITIONS = _processor("processor_partitions", "", "Partitions that this processor evaluates.")
PROCESSOR_ANOMALY_DELAY = _processor(
    "processor_anomaly_delay_s",
    "",
    "From the event time of an anomaly's revision until the topic, or under `up` the history, has it.",
    kind="histogram",
)
PROCESSOR_CHECKPOINTS = _processor(
    "processor_checkpoints_total", "outcome", "Checkpoints that were `saved`, or found `damaged`."
)
PROCESSOR_DROPPED = _processor(
    "processor_dropped_total",
    "reason",
    "An `expired_message` that Kafka deleted unread, an `oversize_result`, or a `rejected_copy` not stored.",
)

FOLLOWER_LAG = _followers(
    "follower_lag_messages", "follower", "Results that wait for `influx`, `webhook` or `console`."
)
FOLLOWER_DROPPED = _followers(
    "follower_dropped_total",
    "follower reason",
    "Results lost to an outbox's `overflow`, `expired` in Kafka or `unreadable`; points that were `refused`. "
    "The follower `orders` counts a gateway's capture orders.",
)

ANOMALY_POINT = measurement(
    "anomaly",
    "job job_id id kind rank",
    "`revision`, `state`, `cause`, `severity`, `nodes`, `summary`, `reason`, `silenced`, and each number "
    "of the evidence as `evidence_<name>`",
    "Each revision of an anomaly, once for each culprit.",
)
JOB_POINT = measurement(
    "job",
    "job job_id",
    "`state`, `step_time_s`, `steps`, `ranks`, `ranks_reporting`, `restarts`, `open_anomalies`",
    "A job, every 2 to 10 s.",
)
CLOCK_POINT = measurement(
    "clock",
    "job job_id node",
    "`offset_s`, `drift_ppm`, `error_s`",
    "A node's clock against that of the job's lowest rank, every 2 to 10 s.",
)
RANK_POINT = measurement("rank", "job job_id rank node", "each figure", "A rank, every 10 s.")
DEVICE_POINT = measurement(
    "device", "node device device_kind", "each figure", "A GPU or NIC port, every 10 s."
)
