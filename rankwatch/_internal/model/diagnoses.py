"""When a diagnosis no longer explains its anomaly."""

from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.anomaly_pb2 import Diagnosis


def is_about_others(diagnosis: Diagnosis, record: Anomaly) -> bool:
    """Tell whether the culprits have been replaced. In a hang, victims time out, and the cause stands."""
    blames = record.kind != Kind.HANG and bool(diagnosis.ranks and record.ranks)
    return blames and set(diagnosis.ranks).isdisjoint(record.ranks)
