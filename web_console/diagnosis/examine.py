"""Turns a finished capture into a diagnosis. It reads untrusted files, so it runs in the worker process."""

from pathlib import Path
from typing import Any

from google.protobuf import json_format

from rankwatch._internal.captures.model import read_manifest
from rankwatch._internal.model.kinds import Method, traits
from rankwatch.anomalies import from_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import BASELINE_ADVICE, Case, inconclusive
from web_console.diagnosis.hang import explain_hang
from web_console.diagnosis.memory_growth import explain_growth
from web_console.diagnosis.straggler import explain_slow_rank


def examine(folder: str, anomaly: dict[str, Any]) -> dict[str, Any]:
    """Return the diagnosis as JSON. Raise `RankwatchError` if the capture lacks the data for one."""
    captured = {each.rank or 0: each for each in read_manifest(Path(folder)).ranks}
    case = Case(from_dict(anomaly), Path(folder), captured)
    method = traits(case.record.kind).diagnosis
    if method is Method.STACK_DUMP:
        return json_format.MessageToDict(explain_hang(case))
    if case.record.ranks and not case.culprits:
        raise RankwatchError(f"No agent found rank {case.record.ranks[0]}: it may have ended.")
    if method is Method.MEMORY:
        diagnosis = explain_growth(case)
    elif method is Method.COMPARE_RANKS and case.culprits and case.peers:
        diagnosis = explain_slow_rank(case)
    else:
        diagnosis = _without_comparison(case)
    diagnosis.ranks[:], diagnosis.peers[:] = case.culprits, case.peers if case.culprits else []
    return json_format.MessageToDict(diagnosis)


def _without_comparison(case: Case) -> Diagnosis:
    """Give the costliest finding only as a lead, because that code may always have been slow."""
    rank = next(iter(case.culprits or case.captured))
    findings = case.read(rank).findings
    if traits(case.record.kind).diagnosis is Method.NETWORK:
        return inconclusive(
            "No line of code explains a slow network. The report shows each collective beside counters of "
            "the NICs and sockets."
        )
    summary, advice = "No healthy rank was recorded to compare with.", [BASELINE_ADVICE]
    if findings:
        summary += f" The costliest finding on rank {rank}: {findings[0].summary}"
        advice += findings[0].advice
    return inconclusive(summary, advice)
