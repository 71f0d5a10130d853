"""Which anomalies a silence covers."""

from fnmatch import fnmatchcase

from rankwatch.v1.anomaly_pb2 import Anomaly, Silence


def matches(name: str, pattern: str) -> bool:
    """Match a job or node name. Many names contain brackets, so only * and ? are wildcards."""
    return bool(name) and fnmatchcase(name, pattern.replace("[", "[[]"))


def covers(silence: Silence, record: Anomaly) -> bool:
    """Tell whether a silence applies. A silence for nodes must match every node of the anomaly."""
    if silence.anomaly_id not in ("", record.id) or silence.kind not in ("", record.kind):
        return False
    if silence.job and silence.job != record.job_id and not matches(record.job, silence.job):
        return False
    return not silence.node or all(matches(node, silence.node) for node in record.nodes or [""])
