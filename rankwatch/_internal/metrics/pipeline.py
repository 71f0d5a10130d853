"""Results of the detectors, and the health of the pipeline."""

from rankwatch._internal.metrics.catalogue import measurement, metric

_RESULTS = "Results, from `processor` and `up`"
_GATEWAY = "The gateway, from `gateway` and `up`"
_PROCESSOR = "The processor, from `processor` and `up`"
_JOB = "workload job_id"
_NODES = "Agents, from `processor` and `up`"
_FOLLOWERS = "Followers of the results, from the service that runs each"
_ANOMALY = f"{_JOB} id kind severity silenced cluster namespace"

ANOMALY_OPEN = metric(
    _RESULTS,
    "anomaly_open",
    f"{_ANOMALY} cause rank node",
    "1 for each culprit of an open anomaly. `rank` is empty when no rank is blamed.",
)
ANOMALY_SLOWDOWN = metric(
    _RESULTS, "anomaly_job_slowdown_ratio", _ANOMALY, "How much slower an open anomaly makes its job."
)
ANOMALY_STEP_SHARE = metric(
    _RESULTS, "anomaly_step_share_ratio", _ANOMALY, "The share of each step that it costs: 1 for a hang."
)
ANOMALY_GPU_HOURS = metric(_RESULTS, "anomaly_gpu_hours_lost", _ANOMALY, "GPU hours that it has cost so far.")
ANOMALY_GROWTH = metric(_RESULTS, "anomaly_growth_bytes_per_s", f"{_ANOMALY} pool", "How fast memory grows.")
ANOMALY_TIME_TO_OOM = metric(
    _RESULTS,
    "anomaly_time_to_oom_s",
    f"{_ANOMALY} pool",
    "Time left until the pool is full, where its limit is known.",
)
JOB_STATE = metric(_RESULTS, "job_state", f"{_JOB} state", "1 for the state that the job is in.")
JOB_STEP_TIME = metric(_RESULTS, "job_step_time_s", _JOB, "The job's recent time per step.")
JOB_STEPS = metric(_RESULTS, "job_steps_total", _JOB, "Steps seen since watching began.")
JOB_RANKS = metric(_RESULTS, "job_ranks", _JOB, "The job's world size, where known.")
JOB_RANKS_REPORTING = metric(_RESULTS, "job_ranks_reporting", _JOB, "Ranks that an agent reports on.")
JOB_RESTARTS = metric(_RESULTS, "job_restarts_total", _JOB, "Restarts seen since watching began.")
JOB_IRREGULAR_BATCHES = metric(
    _RESULTS,
    "job_irregular_batches_total",
    f"{_JOB} reason",
    "Batches that were `late`, `repeated` or `missing`.",
)
JOB_DROPPED_EVENTS = metric(_RESULTS, "job_dropped_events_total", _JOB, "Events that agents lost.")
JOB_CLOCK_ERROR = metric(
    _RESULTS, "job_clock_error_s", _JOB, "The largest error bound among the clocks of the job's nodes."
)
JOB_RANKS_OMITTED = metric(
    _RESULTS, "job_ranks_omitted", _JOB, "Ranks that have no series because of the caps. Culprits come first."
)
RANK_FIGURE = metric(_RESULTS, "rank_<figure>", f"{_JOB} rank node", "The latest figure of a rank.")
DEVICE_FIGURE = metric(
    _RESULTS, "device_<figure>", "node device device_kind", "The latest figure of a GPU or NIC port."
)
DEVICES_OMITTED = metric(
    _RESULTS,
    "devices_omitted",
    "",
    "Devices that have no series because of the cap. Blamed nodes come first.",
)
DEVICE_EVENTS = metric(
    _RESULTS,
    "device_events_total",
    "node device event code",
    "Hardware faults: `xid` by its number, `ecc` or `gpu_lost`.",
)
COLLECTOR_STATE = metric(
    _RESULTS,
    "collector_state",
    "node collector state",
    "1 for a collector's state: `ok`, `degraded`, `unavailable` or `failed`.",
)

NODE_DATA_AGE = metric(
    _NODES,
    "node_data_age_s",
    "node",
    "The age of the node's newest own batch, which comes every 5 s. It stays for 6 hours of silence.",
)
SPOOL_BATCHES = metric(
    _NODES, "agent_spool_batches", "node", "Batches that waited in the spool when the newest was made."
)
SPOOL_BYTES = metric(_NODES, "agent_spool_bytes", "node", "Their size.")
SPOOL_LIMIT = metric(
    _NODES, "agent_spool_limit_bytes", "node", "The size at which the spool drops its oldest."
)
SPOOL_DROPPED = metric(_NODES, "agent_dropped_batches_total", "node", "Batches that the spool had to drop.")

GATEWAY_STREAMS = metric(_GATEWAY, "gateway_streams", "", "Agents that are connected.")
GATEWAY_BATCHES = metric(
    _GATEWAY,
    "gateway_batches_total",
    "outcome",
    "Batches that were `stored`, `rejected` as malformed, or `deferred` because the store was down.",
)
GATEWAY_PENDING = metric(_GATEWAY, "gateway_pending_bytes", "", "Size of the batches not yet answered.")

PROCESSOR_BATCHES = metric(
    _PROCESSOR, "processor_batches_total", "outcome", "Batches that the engine `processed`, or `rejected`."
)
PROCESSOR_LAG = metric(
    _PROCESSOR, "processor_lag_messages", "", "Messages that wait in this processor's Kafka partitions."
)
PROCESSOR_LAG_TIME = metric(_PROCESSOR, "processor_lag_s", "", "How long the oldest of them has waited.")
PROCESSOR_PARTITIONS = metric(
    _PROCESSOR, "processor_partitions", "", "Partitions that this processor judges."
)
PROCESSOR_ANOMALY_DELAY = metric(
    _PROCESSOR,
    "processor_anomaly_delay_s",
    "",
    "From the event time of an anomaly's revision until the topic, or under `up` the history, has it.",
    kind="histogram",
)
PROCESSOR_CHECKPOINTS = metric(
    _PROCESSOR, "processor_checkpoints_total", "outcome", "Checkpoints that were `saved`, or found `damaged`."
)
PROCESSOR_DROPPED = metric(
    _PROCESSOR,
    "processor_dropped_total",
    "reason",
    "An `expired_message` that Kafka deleted unread, an `oversize_result`, or a `rejected_copy` not stored.",
)

FOLLOWER_LAG = metric(
    _FOLLOWERS, "follower_lag_messages", "follower", "Results that wait for `influx`, `webhook` or `console`."
)
FOLLOWER_DROPPED = metric(
    _FOLLOWERS,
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
