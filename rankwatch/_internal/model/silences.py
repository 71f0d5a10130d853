"""Which anomalies a silence covers."""

from fnmatch import fnmatchcase

from rankwatch.v1.anomaly_pb2 import Anomaly, Silence


def matches(name: str, pattern: str) -> bool:
    """Match a job's or a node's name. A bracket is part of many a name, so only * and ? are special."""
    return bool(name) and fnmatchcase(name, pattern.replace("[", "[[]"))


def covers(silence: Silence, record: Anomaly) -> bool:
    """Tell whether a silence applies. One for a node hides nothing that other nodes have a part in."""
    if silence.anomaly_id not in ("", record.id) or silence.kind not in ("", record.kind):
        return False
    if silence.job and silence.job != record.job_id and not matches(record.job, silence.job):
        return False
    return not silence.node or all(matches(node, silence.node) for node in record.nodes or [""])
