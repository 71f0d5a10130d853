"""Finds the ranks of this node that a capture's target names."""

from collections.abc import Collection, Iterator

from edge_agent.collector import Rank, Roots
from edge_agent.discovery import procfs
from rankwatch.v1.capture_pb2 import Locate

# Deeper than any launcher nests. It also ends a loop that a reused PID can cause.
_MAX_GENERATIONS = 64


def matching(locate: Locate, ranks: Collection[Rank], node: str, roots: Roots) -> list[Rank]:
    """Only ranks can match, so an order reaches no process that the agent was told to leave alone."""
    if locate.kind == "pid":
        found = [rank for rank in ranks if str(rank.pid) == locate.name]
        found = found or [rank for rank in ranks if locate.name in map(str, _ancestors(rank.pid, roots))]
    else:
        kinds = ("job", "pod", "node") if locate.kind == "name" else (locate.kind,)
        by_kind = ([rank for rank in ranks if locate.name in _names(kind, rank, node)] for kind in kinds)
        found = next(filter(None, by_kind), [])
    wanted = set(locate.ranks)
    return [rank for rank in found if not wanted or rank.rank in wanted]


def _names(kind: str, rank: Rank, node: str) -> tuple[str | None, ...]:
    if kind == "job":
        return rank.job.id, rank.job.name, rank.job.labels.get("slurm_job_id")
    if kind == "pod" and (pod := rank.labels.get("pod")):
        return pod, f"{rank.job.labels.get('namespace')}/{pod}"
    return (node,) if kind == "node" else ()


def _ancestors(pid: int, roots: Roots) -> Iterator[int]:
    for _ in range(_MAX_GENERATIONS):
        try:
            pid = procfs.read_stat(f"{roots.proc}/{pid}").parent
        except OSError:
            return
        yield pid
