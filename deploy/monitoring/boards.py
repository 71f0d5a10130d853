"""The five boards. Ranks come from InfluxDB, which has them all, and the rest from Prometheus."""

from deploy.monitoring.panels import CONSOLE, Influx, Prom, board, chart, choice, listing, number

_LINKS = {
    "id": CONSOLE + "/anomalies/${__value.text}",
    "workload": "/d/rankwatch-job?var-workload=${__value.text:percentencode}&${__url_time_range}",
    "node": "/d/rankwatch-node?var-node=${__value.text:percentencode}&${__url_time_range}",
}


def _links(*columns: str) -> dict[str, str]:
    return {column: _LINKS[column] for column in columns}


def _count(series: str, per: str) -> str:
    """Count series. If there are none, give 0 as long as a processor is running."""
    return f"count(max by ({per}) ({series})) or 0 * count(rankwatch_processor_batches_total)"


def _open_anomalies(selector: str, span: int) -> object:
    columns = "id, kind, cause, severity, workload, rank, node, silenced"
    query = Prom(f"max by ({columns}) (rankwatch_anomaly_open{{{selector}}})")
    return listing("Open anomalies", query, _links("id", "workload", "node"), span=span)


def _rate(series: str, by: str) -> Prom:
    return Prom(f"sum by ({by}) (rate({series}[$__rate_interval]))", "{{" + by.replace(", ", "}} {{") + "}}")


_GPU = 'device_kind="gpu"'

_FLEET = [
    number("Jobs", _count("rankwatch_job_state", "job_id")),
    number("Nodes reporting", _count("rankwatch_node_data_age_s < 120", "node")),
    number("GPUs", _count(f"rankwatch_device_gpu_memory_bytes{{{_GPU}}}", "node, device")),
    number("Open anomalies", _count('rankwatch_anomaly_open{silenced="false"}', "id"), bad_from=1),
    number(
        "Jobs not fully measured",
        _count('rankwatch_job_state{state=~"no_data|unmeasured|partial"}', "job_id"),
        bad_from=1,
    ),
    number("GPU utilisation", "avg(rankwatch_device_gpu_utilization_ratio)", "percentunit"),
    _open_anomalies("", 24),
    chart(
        "Jobs that have crashed, diverged or hung",
        "short",
        Prom(
            'count by (kind) (max by (job_id, kind) (rankwatch_anomaly_open{kind=~"crash|divergence|hang"}))',
            "{{kind}}",
        ),
        about="A job that has stopped, but is not yet a hang, is `stalled` in Jobs by state.",
    ),
    listing(
        "Jobs that restart most",
        Prom("topk(20, max by (workload) (rankwatch_job_restarts_total) > 0)"),
        _links("workload"),
        value="Restarts",
    ),
    chart(
        "Jobs by state",
        "short",
        Prom("count by (state) (max by (job_id, state) (rankwatch_job_state))", "{{state}}"),
        stacked=True,
    ),
    chart(
        "GPUs' worth of time being lost",
        "short",
        Prom(
            "sum by (kind) (topk by (job_id) (1, max by (kind, job_id) (rankwatch_anomaly_step_share_ratio)) "
            "* on (job_id) group_left max by (job_id) (rankwatch_job_ranks_reporting))",
            "{{kind}}",
        ),
        about="For each job, its ranks times the share of a step that its costliest open anomaly costs.",
        stacked=True,
    ),
    listing(
        "Nodes that did most harm in a week",
        Prom("topk(20, max by (node) (rankwatch_node_gpu_hours_lost))"),
        _links("node"),
        value="GPU hours lost",
    ),
    listing(
        "Jobs that use their GPUs least",
        Prom("bottomk(20, avg_over_time(rankwatch:job_gpu_utilization:ratio[15m]))"),
        _links("workload"),
        value="Utilisation",
        unit="percentunit",
    ),
]

_THIS_JOB = 'workload="$workload"'
_JOB_POINTS = '"job" =~ /^${workload:regex}$/ AND $timeFilter'


def _by_rank(title: str, unit: str, figure: str, about: str = "") -> object:
    """Chart the spread of all ranks, since 16,384 lines would show nothing, and beside it the chosen rank."""
    points = f'FROM "rankwatch_rank" WHERE {_JOB_POINTS}'
    spread = ", ".join(f'{how}("{figure}") AS "{how}"' for how in ("max", "median", "min"))
    chosen = f'mean("{figure}") {points} AND "rank" =~ /^${{rank:regex}}$/'
    return chart(
        title,
        unit,
        Influx(f"SELECT {spread} {points} GROUP BY time($__interval) fill(null)", "$col"),
        Influx(f'SELECT {chosen} GROUP BY time($__interval), "rank" fill(null)', "rank $tag_rank"),
        about=about,
        span=8,
    )


_JOB = [
    number("Step time", f"max(rankwatch_job_step_time_s{{{_THIS_JOB}}})", "s"),
    number("Ranks", f"max(rankwatch_job_ranks{{{_THIS_JOB}}})"),
    number("Ranks reporting", f"max(rankwatch_job_ranks_reporting{{{_THIS_JOB}}})"),
    number("Restarts", f"max(rankwatch_job_restarts_total{{{_THIS_JOB}}})"),
    number("Open anomalies", _count(f"rankwatch_anomaly_open{{{_THIS_JOB}}}", "id"), bad_from=1),
    number("Clock error", f"max(rankwatch_job_clock_error_s{{{_THIS_JOB}}})", "s"),
    chart(
        "Step time",
        "s",
        Influx(
            f'SELECT mean("step_time_s") FROM "rankwatch_job" WHERE {_JOB_POINTS} '
            "GROUP BY time($__interval) fill(null)",
            "step",
        ),
    ),
    listing(
        "Ranks that work longest per step",
        Influx(
            'SELECT top("own_time_s", "rank", "node", 10) AS "own_time_s" FROM '
            f'(SELECT mean("own_time_s") AS "own_time_s" FROM "rankwatch_rank" WHERE {_JOB_POINTS} '
            'GROUP BY "rank", "node")'
        ),
        _links("node"),
    ),
    _by_rank("Own time per step", "s", "own_time_s", "A straggler works longest."),
    _by_rank("Waiting per step", "s", "wait_time_s", "A straggler waits least."),
    _by_rank("GPU utilisation", "percentunit", "gpu_utilization_ratio", "Spinning in NCCL counts as busy."),
    _by_rank("GPU memory", "bytes", "gpu_memory_bytes"),
    _by_rank("Host memory", "bytes", "host_memory_bytes"),
    _by_rank("CPU cores used", "short", "cpu_used_ratio"),
    _by_rank("Loss", "short", "loss", "Only under `rankwatch run`. It has a gap while it is not finite."),
    _by_rank("Losses that are NaN or infinite", "percentunit", "loss_not_finite_ratio"),
    _by_rank("Waiting for data", "percentunit", "data_wait_ratio", "Only under `rankwatch run`."),
    listing(
        "Anomalies",
        Influx(
            'SELECT "id", "kind", "rank", "state", "severity", "cause", "summary" FROM "rankwatch_anomaly" '
            f"WHERE {_JOB_POINTS} ORDER BY time DESC LIMIT 100"
        ),
        _links("id"),
        span=24,
    ),
]

_THIS_NODE = 'node="$node"'


def _by_device(title: str, unit: str, figure: str) -> object:
    query = Prom(f"max by (device) (rankwatch_device_{figure}{{{_THIS_NODE}}})", "{{device}}")
    return chart(title, unit, query, span=8)


def _of_node(series: str) -> str:
    return f"max({series}{{{_THIS_NODE}}}) or 0 * max(rankwatch_node_data_age_s{{{_THIS_NODE}}})"


_NODE = [
    number("Last heard", f"min(rankwatch_node_data_age_s{{{_THIS_NODE}}})", "s", bad_from=120),
    number("GPUs", _count(f"rankwatch_device_gpu_memory_bytes{{{_THIS_NODE}, {_GPU}}}", "device")),
    number("Open anomalies", _count(f"rankwatch_anomaly_open{{{_THIS_NODE}}}", "id"), bad_from=1),
    number("Jobs harmed in a week", _of_node("rankwatch_node_jobs_harmed"), bad_from=3),
    number("GPU hours lost in a week", _of_node("rankwatch_node_gpu_hours_lost")),
    number("Spool", f"max(rankwatch_agent_spool_bytes{{{_THIS_NODE}}})", "bytes"),
    _open_anomalies(_THIS_NODE, 24),
    _by_device("GPU utilisation", "percentunit", "gpu_utilization_ratio"),
    _by_device("GPU memory", "bytes", "gpu_memory_bytes"),
    _by_device("SM clock", "hertz", "gpu_sm_clock_hz"),
    _by_device("Temperature", "celsius", "gpu_temperature_celsius"),
    _by_device("Power", "watt", "gpu_power_watts"),
    _by_device("Corrected ECC errors", "short", "gpu_ecc_corrected_total"),
    _by_device("RDMA sent", "Bps", "nic_transmit_bytes_per_s"),
    _by_device("RDMA received", "Bps", "nic_receive_bytes_per_s"),
    _by_device("RDMA errors a second", "short", "nic_errors_per_s"),
    listing(
        "Hardware events",
        Prom(f"max by (device, event, code) (rankwatch_device_events_total{{{_THIS_NODE}}})"),
        {},
        value="Count",
    ),
    listing("Collectors", Prom(f"max by (collector, state) (rankwatch_collector_state{{{_THIS_NODE}}})"), {}),
]

_THIS_SERVICE = 'service="$service"'


def _latency(quantile: str) -> str:
    return f'max(rankwatch_service_latency_s{{{_THIS_SERVICE}, quantile="{quantile}"}})'


_SERVICES = [
    number("Requests a second", f"rankwatch:service_requests:rate5m{{{_THIS_SERVICE}}}"),
    number("Errors", f"rankwatch:service_errors:ratio5m{{{_THIS_SERVICE}}}", "percentunit", bad_from=0.05),
    number("Median", _latency("0.5"), "s"),
    number("90th percentile", _latency("0.9"), "s"),
    number("99th percentile", _latency("0.99"), "s"),
    number("Findings", _count(f"rankwatch_service_finding{{{_THIS_SERVICE}}}", "kind, stage"), bad_from=1),
    chart(
        "Latency",
        "s",
        Prom(f"max by (quantile) (rankwatch_service_latency_s{{{_THIS_SERVICE}}})", "{{quantile}}"),
    ),
    chart(
        "Requests and errors",
        "reqps",
        _rate(f"rankwatch_service_requests_total{{{_THIS_SERVICE}}}", "service")._replace(legend="requests"),
        _rate(f"rankwatch_service_errors_total{{{_THIS_SERVICE}}}", "service")._replace(legend="errors"),
    ),
    chart(
        "Where the time goes",
        "percentunit",
        Prom(f"max by (stage) (rankwatch_stage_share_ratio{{{_THIS_SERVICE}}})", "{{stage}}"),
        stacked=True,
    ),
    chart(
        "99th percentile of each stage",
        "s",
        Influx(
            'SELECT max("p99_s") FROM "rankwatch_stage" WHERE "service" =~ /^${service:regex}$/ '
            'AND $timeFilter GROUP BY time($__interval), "stage" fill(null)',
            "$tag_stage",
        ),
    ),
    listing(
        "Findings", Prom(f"max by (kind, stage) (rankwatch_service_finding{{{_THIS_SERVICE}}})"), {}, span=24
    ),
]

_OURS = 'job="rankwatch"'

_PIPELINE = [
    number("Agents connected", "sum(rankwatch_gateway_streams)"),
    number("Silent agents", _count("rankwatch_node_data_age_s > 120", "node"), bad_from=1),
    number(
        "Failing collectors",
        _count('rankwatch_collector_state{state="failed"}', "node, collector"),
        bad_from=1,
    ),
    number("Processor lag", "max(rankwatch_processor_lag_s)", "s", bad_from=60),
    number("Partitions held", "sum(rankwatch_processor_partitions)"),
    number("Services down", f"sum(1 - up{{{_OURS}}})", bad_from=1),
    chart("Batches at the gateways", "ops", _rate("rankwatch_gateway_batches_total", "outcome"), span=8),
    chart("Batches at the processors", "ops", _rate("rankwatch_processor_batches_total", "outcome"), span=8),
    chart("Dropped in 15 minutes", "short", Prom("rankwatch:dropped:increase15m", "{{place}}"), span=8),
    chart("Processor lag", "s", Prom("rankwatch_processor_lag_s", "{{instance}}"), span=8),
    chart(
        "Results that wait",
        "short",
        Prom("sum by (follower) (rankwatch_follower_lag_messages)", "{{follower}}"),
        span=8,
    ),
    chart(
        "Fullest spools",
        "percentunit",
        Prom("topk(10, rankwatch_agent_spool_bytes / rankwatch_agent_spool_limit_bytes)", "{{node}}"),
        span=8,
    ),
    chart(
        "CPU cores", "short", _rate(f"process_cpu_seconds_total{{{_OURS}}}", "component, instance"), span=8
    ),
    chart(
        "Memory",
        "bytes",
        Prom(f"process_resident_memory_bytes{{{_OURS}}}", "{{component}} {{instance}}"),
        span=8,
    ),
    chart("Captures on disk", "bytes", Prom("sum(rankwatch_captures_stored_bytes)"), span=8),
    listing(
        "Nodes heard from longest ago",
        Prom("topk(20, min by (node) (rankwatch_node_data_age_s))"),
        _links("node"),
        value="Silence",
        unit="s",
    ),
    listing(
        "Collectors across the fleet",
        Prom("count by (collector, state) (max by (node, collector, state) (rankwatch_collector_state))"),
        {},
        value="Nodes",
    ),
]

BOARDS = {
    "fleet": board("fleet", "Fleet", _FLEET, page="/", anomalies='severity="critical"'),
    "job": board(
        "job",
        "Job",
        _JOB,
        page="/jobs/${workload:percentencode}",
        anomalies=_THIS_JOB,
        variables=[
            choice("workload", "Job", "rankwatch_job_state"),
            choice("rank", "Rank", f"rankwatch_rank_host_memory_bytes{{{_THIS_JOB}}}").multi(True),
        ],
    ),
    "node": board(
        "node",
        "Node and GPU",
        _NODE,
        page="/nodes/${node:percentencode}",
        anomalies=_THIS_NODE,
        variables=[choice("node", "Node", "rankwatch_node_data_age_s")],
    ),
    "services": board(
        "services",
        "Inference services",
        _SERVICES,
        page="/services?service=${service:percentencode}",
        anomalies='kind=~"memory_growth|gpu_fault"',
        variables=[choice("service", "Service", "rankwatch_service_requests_total")],
    ),
    "pipeline": board("pipeline", "Pipeline health", _PIPELINE, page="/", anomalies='severity="critical"'),
}
