"""Decides whether a diagnosis still explains its anomaly."""

from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.anomaly_pb2 import Diagnosis


def is_about_others(diagnosis: Diagnosis, record: Anomaly) -> bool:
    """Tell whether all culprits have changed. A hang is exempt: its victims time out, but the cause stays."""
    blames = record.kind != Kind.HANG and bool(diagnosis.ranks and record.ranks)
    return blames and set(diagnosis.ranks).isdisjoint(record.ranks)
