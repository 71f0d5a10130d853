"""Ranks nodes and GPUs by the anomalies that the hardware may have caused."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from rankwatch._internal.model.kinds import traits
from rankwatch.anomalies import Anomaly, Cause, Kind, State
from sinks.store.history import History
from web_console.bad_nodes.drain_commands import Command, drain_commands

DEFAULT_DAYS = 7
# The history keeps anomalies for this long.
MAX_DAYS = 30

_KINDS = [kind for kind in Kind if traits(kind).may_be_hardware_fault]
# These causes would follow the job to any other node.
_CAUSES_IN_THE_JOB = (Cause.DATA_LOADING, Cause.PYTHON_GC, Cause.CPU_THROTTLED, Cause.USER_CODE)
_HANGS_OF_A_MACHINE = (Cause.NODE_UNREACHABLE, Cause.GPU_STUCK)
_CRASHES_OF_A_MACHINE = (Cause.XID, Cause.ECC, Cause.GPU_LOST)
# A job's own kernels cause these Xids. They count against a node only if several jobs had them there.
_APPLICATION_XIDS = (13, 31, 43, 45)
# A slow link has two ends. If more nodes and no rank are named, the fault was not located.
_ENDS_OF_A_LINK = 2
_MAX_LISTED = 20
_MAX_RECORDS_PER_KIND = 50_000
# A ranking is cached for this many times as long as it took to compute, so that it uses little CPU.
_REUSE_FACTOR = 50


class Harm(BaseModel):
    """The harm that one machine or GPU has caused."""

    jobs_harmed: int = Field(description="Distinct jobs.")
    gpu_hours_lost: float = Field(description="By all GPUs of those jobs.")
    incidents: int
    open_incidents: int
    causes: dict[str, int]

    def badness(self) -> tuple[float, ...]:
        """Return the sort key. Jobs count first, since one bad job can lose many hours on a good node."""
        return self.jobs_harmed, self.gpu_hours_lost, self.open_incidents, self.incidents


class Gpu(Harm):
    """A GPU that was named in a node's incidents."""

    uuid: str
    index: str | None


class Node(Harm):
    """A machine that has harmed jobs, or has faults."""

    name: str
    jobs: list[str] = Field(description="The names of the latest jobs that it harmed.")
    idle_faults: int = Field(description="Faults of GPUs that no job was using.")
    kinds: dict[str, int]
    last_at: datetime
    anomaly_ids: list[str] = Field(description="Open ones first, then the latest.")
    gpus: list[Gpu]
    commands: list[Command] = Field(description="To take it out of service.")


class Ranking:
    def __init__(self, history: History) -> None:
        self._history = history
        self._last: dict[int, tuple[float, list[Node]]] = {}

    def nodes(self, days: int = DEFAULT_DAYS) -> list[Node]:
        """Return the nodes with incidents that are open or were within the last days, the worst first."""
        started_s = time.monotonic()
        if days not in self._last or self._last[days][0] <= started_s:
            oldest_s = time.time() - days * 86_400
            nodes = rank_nodes(
                record
                for kind in _KINDS
                for record in self._history.anomalies(_MAX_RECORDS_PER_KIND, kind=kind, since_s=oldest_s)
            )
            self._last[days] = started_s + _REUSE_FACTOR * (time.monotonic() - started_s), nodes
        return self._last[days][1]


def rank_nodes(records: Iterable[Anomaly]) -> list[Node]:
    """Return the nodes that these anomalies point to, the worst first."""
    by_node: defaultdict[str, list[Anomaly]] = defaultdict(list)
    for record in filter(_points_to_a_machine, records):
        for name in record.nodes:
            by_node[name].append(record)
    nodes = []
    for name, incidents in sorted(by_node.items()):
        if len({each.job_id for each in incidents if each.job_id and _is_application_xid(each)}) < 2:
            incidents = [each for each in incidents if not _is_application_xid(each)]  # noqa: PLW2901
        if incidents:
            nodes.append(_node(name, incidents))
    return sorted(nodes, key=Harm.badness, reverse=True)


def _points_to_a_machine(record: Anomaly) -> bool:
    if record.kind == Kind.HANG:
        return record.cause in _HANGS_OF_A_MACHINE
    if record.kind == Kind.CRASH:
        return record.cause in _CRASHES_OF_A_MACHINE
    if record.kind == Kind.NETWORK_FAULT:
        return bool(record.ranks) or len(record.nodes) <= _ENDS_OF_A_LINK
    return record.kind in _KINDS and record.cause not in _CAUSES_IN_THE_JOB


def _figure(record: Anomaly, name: str) -> float:
    return record.evidence.fields[name].number_value if name in record.evidence.fields else 0.0


def _is_application_xid(record: Anomaly) -> bool:
    return _figure(record, "xid") in _APPLICATION_XIDS


def _harm(incidents: Sequence[Anomaly]) -> dict[str, Any]:
    # The nodes of one incident share its cost.
    hours = sum(_figure(each, "gpu_hours_lost") / len(each.nodes) for each in incidents)
    return {
        "jobs_harmed": len({each.job_id for each in incidents if each.job_id}),
        "gpu_hours_lost": round(hours, 4),
        "incidents": len(incidents),
        "open_incidents": sum(each.state == State.OPEN for each in incidents),
        "causes": dict(Counter(each.cause for each in incidents).most_common()),
    }


def _node(name: str, incidents: list[Anomaly]) -> Node:
    incidents.sort(key=lambda each: (each.state != State.OPEN, -each.updated_at.seconds, each.id))
    by_gpu: defaultdict[str, list[Anomaly]] = defaultdict(list)
    for each in incidents:
        if each.labels.get("gpu_uuid") and each.kind != Kind.NETWORK_FAULT:
            by_gpu[each.labels["gpu_uuid"]].append(each)
    gpus = []
    for uuid, of_gpu in sorted(by_gpu.items()):
        index = next(filter(None, (each.labels.get("gpu_index") for each in of_gpu)), None)
        gpus.append(Gpu(uuid=uuid, index=index, **_harm(of_gpu)))
    kinds = dict(Counter(each.kind for each in incidents).most_common())
    labels = {label for each in incidents for label in each.labels}
    return Node(
        name=name,
        jobs=list(dict.fromkeys(each.job for each in incidents if each.job))[:_MAX_LISTED],
        idle_faults=sum(not each.job_id and "jobs" not in each.evidence.fields for each in incidents),
        kinds=kinds,
        last_at=max(each.updated_at.ToDatetime(UTC) for each in incidents),
        anomaly_ids=[each.id for each in incidents[:_MAX_LISTED]],
        gpus=sorted(gpus, key=Harm.badness, reverse=True),
        commands=drain_commands(name, labels, f"rankwatch: {', '.join(kinds)}"),
        **_harm(incidents),
    )
