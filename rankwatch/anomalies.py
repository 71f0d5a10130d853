"""The anomaly record: the values of its fields, and the JSON that the topic, API and commands share."""

from enum import StrEnum
from typing import Any

from google.protobuf import json_format

from rankwatch._internal.model.kinds import Kind
from rankwatch.errors import FormatError, NewerFormatError
from rankwatch.v1.anomaly_pb2 import Anomaly

__all__ = [
    "Anomaly",
    "Cause",
    "Change",
    "DiagnosisState",
    "Kind",
    "Reason",
    "Severity",
    "State",
    "from_dict",
    "to_dict",
]

FORMAT_VERSION = 1


class Cause(StrEnum):
    """Why the anomaly happened, if there is evidence."""

    UNKNOWN = "unknown"
    GPU_THERMAL = "gpu_thermal"
    GPU_CLOCKS = "gpu_clocks"
    GPU_SLOW = "gpu_slow"
    CPU_THROTTLED = "cpu_throttled"
    CPU_CONTENTION = "cpu_contention"
    STORAGE = "storage"
    DATA_LOADING = "data_loading"
    PYTHON_GC = "python_gc"
    USER_CODE = "user_code"
    NETWORK = "network"
    PIPELINE_STAGE = "pipeline_stage"
    PROCESS_STOPPED = "process_stopped"
    PROCESS_EXITED = "process_exited"
    NODE_UNREACHABLE = "node_unreachable"
    GPU_STUCK = "gpu_stuck"
    LEAK = "leak"
    FRAGMENTATION = "fragmentation"
    XID = "xid"
    ECC = "ecc"
    GPU_LOST = "gpu_lost"
    NO_HEADROOM = "no_headroom"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    EXCEPTION = "exception"
    EXIT_STATUS = "exit_status"
    SIGNAL = "signal"
    OOM_KILLER = "oom_killer"
    GPU_OUT_OF_MEMORY = "gpu_out_of_memory"
    LOSS_NOT_FINITE = "loss_not_finite"
    LOSS_SPIKE = "loss_spike"


class Severity(StrEnum):
    """How soon someone should look."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"


class State(StrEnum):
    """Whether the incident is still going on."""

    OPEN = "open"
    RESOLVED = "resolved"


class Reason(StrEnum):
    """Why an incident was resolved."""

    RECOVERED = "recovered"
    JOB_ENDED = "job_ended"
    OUT_OF_MEMORY = "out_of_memory"
    DATA_LOST = "data_lost"
    SUPERSEDED = "superseded"
    CRASHED = "crashed"


class Change(StrEnum):
    """What changed since the previous revision."""

    STATE = "state"
    KIND = "kind"
    CAUSE = "cause"
    SEVERITY = "severity"
    CULPRITS = "culprits"
    DIAGNOSIS = "diagnosis"
    SILENCE = "silence"


class DiagnosisState(StrEnum):
    """The state of the search for the root cause."""

    RUNNING = "running"
    DONE = "done"
    INCONCLUSIVE = "inconclusive"
    FAILED = "failed"


def to_dict(anomaly: Anomaly) -> dict[str, Any]:
    """Return the record as its JSON document."""
    document = json_format.MessageToDict(
        anomaly, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    # Protobuf holds every number of a Struct as a double, and its maps in no fixed order.
    document["evidence"] = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(document.get("evidence", {}).items())
    }
    document["labels"] = dict(sorted(document["labels"].items()))
    return {field.name: document[field.name] for field in Anomaly.DESCRIPTOR.fields if field.name in document}


def from_dict(document: dict[str, Any]) -> Anomaly:
    """Read a record from its JSON document. Fields that a later release added are ignored."""
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"The anomaly record has format {version} and this release reads up to "
            f"{FORMAT_VERSION}: upgrade rankwatch."
        )
    try:
        return json_format.ParseDict(document, Anomaly(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError) as error:
        raise FormatError(f"Not an anomaly record: {error}") from error
