"""Turns a GPU's hardware events into findings, for the jobs on it or, when it is idle, for its node."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from rankwatch._internal.formatting import counted, listing, ranks_on, verb
from rankwatch._internal.model.columns import unpack
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.events_pb2 import Batch, DeviceEvent, Process
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.support.state_codec import Saved

NAME = "device"
_LOST = "gpu_lost"
# An Xid is an event, not a state: its incident stays open for this long after the last one. A lost GPU's
# stays open until the GPU gives samples again.
_QUIET_S = 600.0
_RESET = "Drain {node} and reset the GPU. If the fault returns, replace it."
_RELEASE_FIRST = (
    "rankwatch's agent holds the GPU open. Before a reset, create the file `detach` in its data folder on "
    "{node}, and remove it afterwards."
)
_APPLICATION = (
    "This is usually a bug in the job's own kernels. Suspect the GPU only if other jobs meet it too."
)
# From NVIDIA's catalogue of Xid errors. An unlisted one is a warning.
_XIDS = {
    13: ("graphics engine exception", Severity.WARNING, _APPLICATION),
    31: ("memory page fault", Severity.WARNING, _APPLICATION),
    43: ("stopped processing", Severity.INFO, _APPLICATION),
    45: (
        "clean-up after an earlier error or a killed job",
        Severity.INFO,
        "Look for an earlier Xid on this GPU.",
    ),
    48: ("double-bit ECC error", Severity.CRITICAL, _RESET),
    63: (
        "memory row remapped",
        Severity.INFO,
        "Reset the GPU when it is next idle, so that the remapping applies.",
    ),
    64: ("memory row remapping failed", Severity.CRITICAL, _RESET),
    74: ("NVLink error", Severity.CRITICAL, _RESET),
    79: (
        "fallen off the bus",
        Severity.CRITICAL,
        "Drain and reboot {node}, and check the GPU's seating and power.",
    ),
    92: ("high rate of single-bit ECC errors", Severity.WARNING, "Run the vendor's diagnostics on {node}."),
    94: (
        "contained memory error",
        Severity.WARNING,
        "Restart the job, and reset the GPU when it is next idle.",
    ),
    95: ("uncontained memory error", Severity.CRITICAL, _RESET),
    119: ("GSP timeout", Severity.CRITICAL, _RESET),
    120: ("GSP error", Severity.CRITICAL, _RESET),
}
_UNLISTED_XID = (
    "",
    Severity.WARNING,
    "Look the code up in NVIDIA's Xid catalogue, and read dmesg on {node}.",
)
# The first follows any killed job. A job goes on after the other two.
_HARMLESS_XIDS = (45, 63, 92)


class GpuFaults(Saved):
    """By subject: the time of the last event, and how many there have been. This is checkpointed."""

    last: dict[str, float] = msgspec.field(default_factory=dict)
    count: dict[str, int] = msgspec.field(default_factory=dict)

    def evaluate(self, batches: Sequence[Batch], now: float, epoch_ns: int, opened: Iterable[str]) -> Verdict:
        verdict = Verdict()
        for batch in batches:
            if self.last and batch.device_samples.subject:
                for index in set(unpack(batch.device_samples)["subject"].tolist()):
                    self._forget(
                        _subject(batch, DeviceEvent(device_id=batch.layout.devices[index].id, kind=_LOST))
                    )
            for event in batch.device_events:
                in_use = any(device.id == event.device_id and device.jobs for device in batch.layout.devices)
                # A job's incidents end with the job, so a lost GPU also gets an incident on its node.
                if in_use and not batch.HasField("job") and event.kind != _LOST:
                    continue
                subject = _subject(batch, event)
                self.last[subject] = now
                self.count[subject] = self.count.get(subject, 0) + (event.code if event.kind == "ecc" else 1)
                at = (event.time_ns + batch.clock.utc_offset_ns - epoch_ns) / 1e9
                verdict.findings.append(
                    _describe(batch, event, self.count[subject], min(max(at, now - 86400), now))
                )
        for subject, last in list(self.last.items()):
            if now - last > _QUIET_S and not subject.startswith(_LOST):
                self._forget(subject)
        verdict.cleared = {subject for subject in opened if subject not in self.last}
        verdict.unchanged = set(self.last)
        return verdict

    def _forget(self, subject: str) -> None:
        self.last.pop(subject, None)
        self.count.pop(subject, None)


def _subject(batch: Batch, event: DeviceEvent) -> str:
    return f"{event.kind}/{event.code if event.kind == 'xid' else ''}/{batch.node}/{event.device_id}"


class Explanation(NamedTuple):
    cause: Cause
    severity: Severity
    # It follows "GPU 3".
    what: str
    # It has a place for `node`.
    advice: str


def explain(kind: str, code: int, count: int = 1) -> Explanation:
    """Say what a device event means, after it has happened `count` times."""
    if kind == "xid":
        meaning, severity, advice = _XIDS.get(code, _UNLISTED_XID)
        what = f"reported Xid {code}" + (f" ({meaning})" if meaning else "")
        return Explanation(Cause.XID, severity, what + (f" {count:,} times" if count > 1 else ""), advice)
    if kind == "ecc":
        what = f"had {counted(count, 'uncorrectable ECC error')}"
        return Explanation(Cause.ECC, Severity.CRITICAL, what, _RESET)
    if kind == _LOST:
        _, severity, advice = _XIDS[79]
        return Explanation(Cause.GPU_LOST, severity, "no longer answers", advice)
    return Explanation(Cause.UNKNOWN, Severity.WARNING, f"reported {kind}", "Read dmesg on {node}.")


def users_of(batch: Batch, event: DeviceEvent) -> list[Process]:
    """Return the batch's processes that run on the event's GPU."""
    return [each for each in batch.layout.processes if event.device_id in each.labels.get("gpu_uuid", "")]


def can_end_a_job(event: DeviceEvent) -> bool:
    return event.kind in ("ecc", _LOST) or (event.kind == "xid" and event.code not in _HARMLESS_XIDS)


def _describe(batch: Batch, event: DeviceEvent, count: int, started: float) -> Finding:
    cause, severity, what, advice = explain(event.kind, event.code, count)
    users = users_of(batch, event)
    ranks = tuple(sorted({process.rank for process in users}))
    device = next((device for device in batch.layout.devices if device.id == event.device_id), None)
    index = (
        str(device.index) if device else next((process.labels.get("gpu_index") for process in users), None)
    )
    jobs = [batch.job.name] if batch.HasField("job") else list(device.jobs if device else ())
    if ranks:
        used = f"{ranks_on(ranks, ())} of {jobs[0]} {verb(ranks, 'runs', 'run')} on it."
    else:
        used = f"It is used by {listing(jobs)}." if jobs else "It is idle."
    steps = (advice, _RELEASE_FIRST) if "reset the gpu" in advice.lower() else (advice,)
    return Finding(
        subject=_subject(batch, event),
        kind=Kind.GPU_FAULT,
        cause=cause,
        severity=severity,
        started=started,
        ranks=ranks,
        nodes=(batch.node,),
        summary=f"GPU {index or event.device_id} on {batch.node} {what}. {used}",
        evidence={
            "xid": event.code if cause == Cause.XID else None,
            "events": count,
            "jobs": ", ".join(jobs) or None,
        },
        advice=tuple(step.format(node=batch.node) for step in steps),
        labels={"gpu_uuid": event.device_id},
    )
