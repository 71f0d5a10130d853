"""Decides whether a diagnosis still explains its anomaly."""

from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.anomaly_pb2 import Diagnosis


def culprits_changed(diagnosis: Diagnosis, record: Anomaly) -> bool:
    """Tell whether all culprits have changed. Never for a hang, whose ranks change as victims time out."""
    blames = record.kind != Kind.HANG and bool(diagnosis.ranks and record.ranks)
    return blames and set(diagnosis.ranks).isdisjoint(record.ranks)
