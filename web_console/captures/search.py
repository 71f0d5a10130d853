"""Finding a target: what the agents offered, when that is all, and which processes to take."""

from collections import Counter
from typing import NamedTuple

from rankwatch._internal.captures.model import Capture, Origin, RankCapture, RankState
from rankwatch._internal.captures.targets import Target, most_ranks
from rankwatch._internal.formatting import rank_ranges
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Candidate, Located, Subject

# Nobody knows how many gateways there are. One that is running answers within this.
_SETTLE_S = 1.5
# An agent that has just lost its gateway is back within this, and an unknown target must not take longer.
_UNKNOWN_S = 3.0
# How long some ranks wait for the others' agents.
_INCOMPLETE_S = 6.0
LIMIT_S = 10.0
# Enough to tell a rank from its peers, at a size that can be stored every half hour.
_PERIODIC_RANKS = 8


class _Found(NamedTuple):
    node: str
    process: Candidate


class TargetSearch:
    """With `sole_gateway`, as under `up`, nobody else can answer."""

    def __init__(self, capture: Capture, target: Target, *, sole_gateway: bool) -> None:
        self._capture = capture
        self._target = target
        self._sole_gateway = sole_gateway
        self._gateways: dict[str, tuple[int, int]] = {}
        self._found: dict[tuple[str, int], _Found] = {}

    def add(self, located: Located) -> None:
        self._gateways[located.gateway_id] = located.asked, located.answered
        for offer in located.offers:
            for process in offer.candidates:
                self._found[offer.node, process.incarnation] = _Found(offer.node, process)

    def _missing(self) -> list[int] | None:
        """Return the ranks that were not offered, or None if it is not known which there should be."""
        processes = [found.process for found in self._found.values()]
        job = processes[0]
        if self._target.ranks:
            return sorted(set(self._target.ranks) - {process.rank for process in processes})
        if self._target.kind == "job" or self._target.name in (job.job_id, job.job_name):
            if self._capture.request.node or not 0 < job.world_size <= 1 << 20:
                return None
            return sorted(set(range(job.world_size)) - {process.rank for process in processes})
        return None

    def is_over(self, elapsed_s: float) -> bool:
        all_answered = bool(self._gateways) and all(asked <= got for asked, got in self._gateways.values())
        if not self._found:
            return elapsed_s >= (_UNKNOWN_S if all_answered else LIMIT_S)
        missing = self._missing()
        if missing == [] or (all_answered and self._sole_gateway):
            return True
        return elapsed_s >= (_SETTLE_S if missing is None else _INCOMPLETE_S)

    def choose(self) -> list[Subject]:
        """Enter the ranks in the capture, and return those to record. Raises `RankwatchError` for none."""
        capture = self._capture
        if not self._found:
            raise RankwatchError(self._not_found_message())
        found = sorted(self._found.values(), key=lambda f: (f.process.job_name, f.process.rank, f.node))
        nodes = sorted({node for node, _ in found})
        if self._target.kind == "pid" and len(nodes) > 1:
            raise RankwatchError(
                f"Nodes {nodes[0]} and {nodes[1]} both have a {self._target}: name the node."
            )
        jobs = {(process.job_id, process.job_name) for _, process in found}
        if len(jobs) == 1:
            capture.job_id, capture.job = jobs.pop()
        found = self._within_limit(found)
        counts, subjects = Counter(process.rank for _, process in found), []
        for index, (node, process) in enumerate(found):
            label = f"rank{process.rank}" + (f"-p{index}" if counts[process.rank] > 1 else "")
            rank = RankCapture(label, process.rank, node, process.pid, process.job_name)
            capture.ranks.append(rank)
            if process.refusal:
                rank.state, rank.message = RankState.FAILED, process.refusal
            else:
                subjects.append(
                    Subject(node=node, pid=process.pid, incarnation=process.incarnation, label=label)
                )
        self._note_missing()
        return subjects

    def _within_limit(self, found: list[_Found]) -> list[_Found]:
        periodic = self._capture.origin == Origin.PERIODIC
        most = _PERIODIC_RANKS if periodic else most_ranks(self._capture.request)
        if len(found) > most:
            self._capture.warnings.append(
                f"Only the first {most:,} of {len(found):,} ranks are captured. Name others as JOB:RANKS."
            )
        return found[:most]

    def _note_missing(self) -> None:
        capture, missing = self._capture, self._missing()
        if self._target.ranks:
            reason = "No agent has this rank: it has ended, its node is unreachable, or the job has none."
            capture.ranks += [
                RankCapture(f"rank{rank}", rank, job=capture.job, state=RankState.FAILED, message=reason)
                for rank in missing or ()
            ]
        elif missing and capture.origin != Origin.PERIODIC:
            capture.warnings.append(f"No agent offered these ranks: {rank_ranges(missing)}.")

    def _not_found_message(self) -> str:
        asked, answered = map(sum, zip((0, 0), *self._gateways.values(), strict=True))
        request = self._capture.request
        node = request.node or (self._target.name if self._target.kind == "node" else "")
        if not self._gateways:
            return (
                f"No gateway answered within {LIMIT_S:g} s. "
                "Check that one runs, its --console, and that its clock agrees with the console's."
            )
        if not asked:
            return (
                f"No agent is connected{f' from node {node}' if node else ''}. Check `rankwatch agent` there."
            )
        if not answered:
            return f"No agent answered within {LIMIT_S:g} s, of {asked:,} that were asked."
        silent = f" {asked - answered:,} of {asked:,} agents did not answer." if asked > answered else ""
        if request.past_s:
            return (
                f"No agent has stacks of {self._target} for that time.{silent} "
                "They are kept only in the `continuous` mode, and for as long as --stacks-minutes."
            )
        advice = (
            "For a process that is part of no job, run `rankwatch capture PID` on its node."
            if self._target.kind == "pid"
            else "`rankwatch top` lists the jobs."
        )
        return f"No agent watches {'' if self._target.ranks else 'a '}{self._target}.{silent} {advice}"
