"""Recording and alert rules. `critical` pages, `warning` is a ticket, and `info` tells nobody."""

import re
from typing import Any

from deploy.monitoring import CONSOLE_URL, RUNBOOK_URL
from rankwatch._internal.model.thresholds import Thresholds

Rule = dict[str, Any]

# An incident that returns within this time keeps its id, so its alert stays up for that long.
_HOLD = f"{Thresholds().reopen_within_s / 60:.0f}m"
# Alertmanager notifies again when a label changes, so culprits and causes go in annotations.
_JOB = "cluster, namespace, workload, job_id"
_TO_ANOMALY = "/anomalies/{{ $labels.id }}"
_TO_JOB = "/jobs/{{ $labels.job_id }}"
_TO_NODE = '/nodes/{{ $labels.node | urlquery | reReplaceAll "[+]" "%20" }}'
_TO_SERVICE = "/services?service={{ $labels.service | urlquery }}"
_SHOWN_CULPRITS = 8
_CRITICAL_CRASH = 'kind="crash", severity="critical"'


def _record(name: str, expression: str) -> Rule:
    return {"record": f"rankwatch:{name}", "expr": expression}


def _alert(name: str, severity: str, expression: str, summary: str, page: str, wait: str = "") -> Rule:
    runbook_url = f"{RUNBOOK_URL}#rankwatch{name.lower()}"
    return {
        "alert": f"Rankwatch{name}",
        "expr": expression,
        **({"for": wait} if wait else {}),
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "console_url": CONSOLE_URL + page, "runbook_url": runbook_url},
    }


def _audible(name: str, labels: str, selector: str = "") -> Rule:
    """Return a rule that is 1 for an open anomaly and 0 for a silenced one. Alerts use its last value."""
    loud, muted = (
        f'max by ({labels}, severity) (rankwatch_anomaly_open{{{selector}silenced="{word}"}})'
        for word in ("false", "true")
    )
    return _record(f"{name}:audible", f"{loud} or 0 * {muted}")


def _held(record: str, selector: str) -> str:
    return f"last_over_time(rankwatch:{record}:audible{{{selector}}}[{_HOLD}])"


def _culprits(kinds: str, key: str) -> str:
    """Return a template that names an alert's present culprits."""
    quoted = kinds.replace('"', "'")
    series = f"max by (rank, node, cause) (rankwatch_anomaly_open{{{quoted}, {key}=%q}})"
    return (
        f'{{{{ range $i, $each := printf "{series}" $labels.{key} | query | sortByLabel "rank" }}}}'
        f"{{{{ if lt $i {_SHOWN_CULPRITS} }}}}"
        "{{ with $each.Labels.rank }}Rank {{ . }}{{ else }}No one rank{{ end }}"
        "{{ with $each.Labels.node }} on {{ . }}{{ end }}, cause {{ $each.Labels.cause }}. "
        f"{{{{ else if eq $i {_SHOWN_CULPRITS} }}}}And more. {{{{ end }}}}"
        "{{ else }}It is not open at the moment.{{ end }}"
    )


def _anomaly(
    kinds: str,
    summary: str,
    *,
    ticket: str,
    severity: str = "warning",
    page: str = "",
    key: str = "id",
    explained_by: str = "",
) -> list[Rule]:
    """Return the alerts for a matcher of kinds. Anomalies that share the `key` label are one incident."""
    record, labels, link = {
        "id": ("anomaly", f"{_JOB}, id, kind", _TO_ANOMALY),
        "job_id": ("anomaly", f"{_JOB}, kind", _TO_JOB),
        "node": ("gpu_fault", "node, kind", _TO_NODE),
    }[key]

    def heard(severities: str) -> str:
        held = _held(record, f'{kinds}, severity=~"{severities}"')
        return f"max by ({labels}) ({held}) == 1"

    if page:
        unless = f" unless on (job_id) {explained_by}" if explained_by else ""
        paged = _held(record, f'{kinds}, severity="critical"')
        alerts = [
            _alert(page, "critical", heard("critical") + unless, summary, link),
            _alert(ticket, "warning", f"{heard('warning')} unless on ({key}) {paged}", summary, link),
        ]
    else:
        alerts = [_alert(ticket, severity, heard("warning|critical"), summary, link)]
    for alert in alerts:
        alert["annotations"]["description"] = _culprits(kinds, key)
    return alerts


_ANOMALIES = [
    _audible("anomaly", f"{_JOB}, id, kind"),
    # A faulty GPU has an anomaly for each job on it, and may have one for its node.
    _audible("gpu_fault", "node, kind", 'kind="gpu_fault", '),
    *_anomaly(
        'kind="hang"',
        "{{ $labels.workload }} has stopped making progress.",
        page="Hang",
        ticket="Stall",
        explained_by=_held("anomaly", 'kind="gpu_fault", severity="critical"') + " == 1",
    ),
    *_anomaly(
        'kind="gpu_fault"',
        "A GPU of {{ $labels.node }} reports a fault.",
        page="GpuFault",
        ticket="GpuErrors",
        key="node",
    ),
    # One leak can grow in several pools, as in the host's memory and the cgroup's.
    *_anomaly(
        'kind="memory_growth"',
        "The memory of {{ $labels.workload }} "
        '{{ with printf "min(rankwatch_anomaly_time_to_oom_s{job_id=%q})" $labels.job_id | query }}'
        "keeps growing, and runs out in {{ . | first | value | humanizeDuration }}"
        "{{ else }}keeps growing or has no headroom{{ end }}.",
        page="OutOfMemorySoon",
        ticket="MemoryGrowth",
        key="job_id",
    ),
    *_anomaly(
        'kind="straggler"',
        "A straggler holds back {{ $labels.workload }}"
        '{{ with printf "max(rankwatch_anomaly_job_slowdown_ratio{id=%q})" $labels.id | query }}'
        ", which runs {{ . | first | value | humanizePercentage }} slower{{ end }}.",
        page="CostlyStraggler",
        ticket="Straggler",
    ),
    # One crash frees its GPUs, and is mostly for the job's owner. A hardware fault pages by itself.
    *_anomaly('kind="crash"', "{{ $labels.workload }} has crashed.", ticket="Crash"),
    _alert(
        "CrashLoop",
        "critical",
        f"max by ({_JOB}, id, kind) ({_held('anomaly', _CRITICAL_CRASH)}) == 1 and on (job_id) "
        "max_over_time(rankwatch_job_restarts_total[30m]) "
        "- min_over_time(rankwatch_job_restarts_total[30m]) >= 3",
        "{{ $labels.workload }} keeps crashing and restarting.",
        _TO_ANOMALY,
    ),
    *_anomaly('kind="divergence"', "The loss of {{ $labels.workload }} has diverged.", ticket="Divergence"),
    *_anomaly('kind="slowdown"', "All of {{ $labels.workload }} is slower than it was.", ticket="Slowdown"),
    *_anomaly(
        'kind="network_fault"', "The transfers of {{ $labels.workload }} have slowed.", ticket="NetworkFault"
    ),
    *_anomaly(
        'kind="imbalance"',
        "The work of {{ $labels.workload }} is uneven.",
        ticket="Imbalance",
        severity="info",
    ),
]
# A new kind alerts without a rule of its own, also while the rules are older than the processors.
_COVERED = "|".join(dict.fromkeys(re.findall(r'kind="(\w+)"', " ".join(rule["expr"] for rule in _ANOMALIES))))
_ANOMALIES += _anomaly(
    f'kind!~"{_COVERED}"', "{{ $labels.workload }} has an anomaly: {{ $labels.kind }}.", ticket="OtherAnomaly"
)

_FLEET = [
    _record("job_gpu_utilization:ratio", "avg by (workload, job_id) (rankwatch_rank_gpu_utilization_ratio)"),
    _alert(
        "RepeatOffenderNode",
        "warning",
        # Two jobs can be chance, or the same job started again.
        "max by (node) (rankwatch_node_jobs_harmed) >= 3 "
        'unless on (node) rankwatch_anomaly_open{silenced="true"}',
        "{{ $labels.node }} has harmed {{ $value }} jobs in a week.",
        _TO_NODE,
        "10m",
    ),
    _alert(
        "GpusUnderused",
        "info",
        # Loading data and saving checkpoints idle a GPU for minutes, and a hang has its own alert.
        "avg_over_time(rankwatch:job_gpu_utilization:ratio[15m]) < 0.2 "
        "and rankwatch:job_gpu_utilization:ratio "
        'unless on (job_id) rankwatch_anomaly_open{kind="hang"}',
        "The GPUs of {{ $labels.workload }} have been busy {{ $value | humanizePercentage }} of the time.",
        _TO_JOB,
        "1h",
    ),
]

_SERVICES = [
    _record("service_requests:rate5m", "sum by (service) (rate(rankwatch_service_requests_total[5m]))"),
    _record(
        "service_errors:ratio5m",
        "sum by (service) (rate(rankwatch_service_errors_total[5m])) "
        "/ (rankwatch:service_requests:rate5m > 0)",
    ),
    _record("service_latency_s:p99", 'max by (service) (rankwatch_service_latency_s{quantile="0.99"})'),
    _alert(
        "RequestLatency",
        "warning",
        # Under a request a second, a minute's 99th percentile is its one slowest request.
        "rankwatch:service_latency_s:p99 "
        "> 0.01 + 2 * quantile_over_time(0.5, rankwatch:service_latency_s:p99[6h]) "
        "and rankwatch:service_requests:rate5m >= 1",
        "The slowest 1% of the requests to {{ $labels.service }} take {{ $value | humanizeDuration }}, "
        "over twice the usual.",
        _TO_SERVICE,
        "10m",
    ),
    _alert(
        "RequestErrors",
        "warning",
        "rankwatch:service_errors:ratio5m > 0.05 and rankwatch:service_requests:rate5m >= 0.1",
        "{{ $value | humanizePercentage }} of the requests to {{ $labels.service }} fail.",
        _TO_SERVICE,
        "5m",
    ),
]

_LOSSES = {
    "spool": "rankwatch_agent_dropped_batches_total",
    "events": "rankwatch_job_dropped_events_total",
    "missing": 'rankwatch_job_irregular_batches_total{reason="missing"}',
    "gateway": 'rankwatch_gateway_batches_total{outcome="rejected"}',
    "engine": 'rankwatch_processor_batches_total{outcome="rejected"}',
    "processor": "rankwatch_processor_dropped_total",
    "follower": "rankwatch_follower_dropped_total",
    "otlp": 'rankwatch_otlp_items_total{outcome="rejected"}',
}

_HEALTH = [
    *(
        _record("dropped:increase15m", f"sum(increase({series}[15m]))") | {"labels": {"place": place}}
        for place, series in _LOSSES.items()
    ),
    _alert(
        "AgentSilent",
        "warning",
        # While the pipeline is behind, every node looks silent.
        "min by (node) (rankwatch_node_data_age_s) > 120 unless on () max(rankwatch_processor_lag_s) > 60",
        "Nothing has come from {{ $labels.node }} for {{ $value | humanizeDuration }}.",
        _TO_NODE,
        "5m",
    ),
    _alert(
        "JobNotMeasured",
        "warning",
        # A server has no world size, and no steps to measure.
        'max by (workload, job_id) (rankwatch_job_state{state=~"no_data|partial"} or '
        '(rankwatch_job_state{state="unmeasured"} and on (job_id) rankwatch_job_ranks > 1))',
        "Some or all ranks of {{ $labels.workload }} are not being measured.",
        _TO_JOB,
        "15m",
    ),
    _alert(
        "CollectorFailing",
        "warning",
        'max by (node, collector) (rankwatch_collector_state{state="failed"})',
        "The {{ $labels.collector }} collector of {{ $labels.node }} is failing.",
        _TO_NODE,
        "15m",
    ),
    _alert(
        "MistypedAnnotation",
        "info",
        'max by (node) (rankwatch_collector_state{collector="kubernetes", state="degraded"})',
        "A pod on {{ $labels.node }} has a mistyped rankwatch.io annotation.",
        _TO_NODE,
        "5m",
    ),
    _alert(
        "ProcessorLag",
        "warning",
        "max(rankwatch_processor_lag_s) > 60",
        "Verdicts come {{ $value | humanizeDuration }} late.",
        "/",
        "5m",
    ),
    _alert(
        "FollowerLag",
        "warning",
        # Use the minimum over ten minutes, so that a short burst does not count.
        "sum by (follower) (min_over_time(rankwatch_follower_lag_messages[10m])) > 1000",
        "{{ $value | humanize }} results wait for {{ $labels.follower }}.",
        "/",
        "5m",
    ),
    _alert(
        "GatewayCannotStore",
        "warning",
        'sum(rate(rankwatch_gateway_batches_total{outcome="deferred"}[5m])) > 0',
        "Gateways cannot write to Kafka, so agents keep their batches.",
        "/",
        "10m",
    ),
    _alert(
        "DataDropped",
        "warning",
        "rankwatch:dropped:increase15m > 0",
        "Data is being dropped ({{ $labels.place }}).",
        "/",
        # Longer than the window, so that one loss does not alert.
        "20m",
    ),
    _alert(
        "WebhookFailing",
        "warning",
        "max(rankwatch_webhook_failing) == 1",
        "The webhook's receiver takes no messages.",
        "/",
        "10m",
    ),
    _alert(
        "ServiceDown",
        "warning",
        'up{job="rankwatch"} == 0',
        "Prometheus cannot scrape the {{ $labels.component }} at {{ $labels.instance }}.",
        "/",
        "5m",
    ),
    _alert(
        "NoProcessor",
        "warning",
        "absent(rankwatch_processor_batches_total)",
        "No processor is scraped, so no anomaly can alert.",
        "/",
        "5m",
    ),
]

GROUPS = {
    "rankwatch-anomalies": _ANOMALIES,
    "rankwatch-fleet": _FLEET,
    "rankwatch-services": _SERVICES,
    "rankwatch-health": _HEALTH,
}
