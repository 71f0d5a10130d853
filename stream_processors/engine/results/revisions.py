"""How one revision of an anomaly follows another."""

from collections.abc import Callable, Sequence

from rankwatch._internal.model.diagnoses import culprits_changed
from rankwatch.anomalies import Anomaly, Cause, Change, DiagnosisState, Kind
from rankwatch.v1.anomaly_pb2 import Diagnosis

_ASPECTS: dict[Change, Callable[[Anomaly], object]] = {
    Change.STATE: lambda record: record.state,
    Change.KIND: lambda record: record.kind,
    Change.CAUSE: lambda record: record.cause,
    Change.SEVERITY: lambda record: record.severity,
    Change.CULPRITS: lambda record: (list(record.ranks), list(record.nodes)),
    Change.DIAGNOSIS: lambda record: diagnosis_order(record.diagnosis),
    Change.SILENCE: lambda record: record.silence.id,
}
# Code that does extra work also waits more for a core. Other causes, such as heat, are not symptoms of code.
_SYMPTOMS_OF_CODE = (Cause.UNKNOWN, Cause.CPU_CONTENTION)


def diagnosis_order(diagnosis: Diagnosis) -> tuple[int, bool]:
    """Return the sort key of a diagnosis, so that a repeated or older one changes nothing."""
    return diagnosis.attempt, diagnosis.state != DiagnosisState.RUNNING


def withdraw(record: Anomaly, why: str) -> None:
    """Turn a root cause that no longer holds into a lead. The attempt's number stays."""
    diagnosis = record.diagnosis
    if diagnosis.state == DiagnosisState.DONE:
        diagnosis.state, diagnosis.summary = DiagnosisState.INCONCLUSIVE, f"{why} {diagnosis.summary}"
        for name in ("location", "stack", "advice", "groups", "cause"):
            diagnosis.ClearField(name)


def settle_cause(record: Anomaly, cause: str, advice: Sequence[str]) -> None:
    """Set the detector's cause and advice, unless a diagnosis that still holds shows a deeper cause."""
    diagnosis = record.diagnosis
    if culprits_changed(diagnosis, record):
        withdraw(record, "Other ranks are at fault now. Before that:")
    # A rank that became slow after the capture may be so for another reason.
    if diagnosis.cause and cause in _SYMPTOMS_OF_CODE and set(record.ranks) <= set(diagnosis.cleared_ranks):
        cause, advice = diagnosis.cause, ["The job's own code is at fault. Its nodes need nothing."]
    elif (record.kind, cause, diagnosis.state) == (Kind.STRAGGLER, Cause.UNKNOWN, DiagnosisState.DONE):
        # The detector's advice is a list of places to search, and the search is over.
        advice = ()
    record.cause, record.advice[:] = cause, advice


def copy_of(record: Anomaly) -> Anomaly:
    copy = Anomaly()
    copy.CopyFrom(record)
    return copy


def stamp_next(before: Anomaly, record: Anomaly, now_ns: int) -> Anomaly:
    """Give a record the revision number, time and list of changes that follow from `before`."""
    record.revision = before.revision + 1
    record.updated_at.FromNanoseconds(now_ns)
    changes = [change for change, aspect in _ASPECTS.items() if aspect(before) != aspect(record)]
    record.changes[:] = changes if before.revision else [Change.STATE]
    return record
