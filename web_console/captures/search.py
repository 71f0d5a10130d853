"""Finds a capture's target: collects the agents' offers, and chooses the processes to record."""

from collections import Counter

from rankwatch._internal.captures.model import Capture, Origin, RankCapture, RankState
from rankwatch._internal.captures.targets import most_ranks, target_of
from rankwatch._internal.formatting import rank_ranges
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Candidate, Located, Subject

# The number of gateways is not known. A running gateway answers within this time.
_SETTLE_S = 1.5
# An agent that lost its gateway reconnects within this time. After it, the target counts as unknown.
_UNKNOWN_S = 3.0
# If only some ranks are offered, wait this long for the rest.
_INCOMPLETE_S = 6.0
LIMIT_S = 10.0
# Enough ranks to compare one with its peers, and few enough to store a capture every half hour.
_PERIODIC_RANKS = 8


class TargetSearch:
    """One search. `sole_gateway` means that no other gateway can answer, as under `rankwatch up`."""

    def __init__(self, capture: Capture, *, sole_gateway: bool) -> None:
        self._capture = capture
        self.target = target_of(capture.request)
        # The only node to ask, if the request names one.
        self.node = capture.request.node or (self.target.name if self.target.kind == "node" else "")
        self._sole_gateway = sole_gateway
        # For each gateway: how many agents it asked, and how many answered.
        self._gateways: dict[str, tuple[int, int]] = {}
        # The offered processes, by node and incarnation.
        self._found: dict[tuple[str, int], Candidate] = {}

    def add(self, located: Located) -> None:
        self._gateways[located.gateway_id] = located.asked, located.answered
        for offer in located.offers:
            for process in offer.candidates:
                self._found[offer.node, process.incarnation] = process

    def _missing(self) -> list[int] | None:
        """Return the ranks that were not offered, or None if the expected ranks are not known."""
        processes = list(self._found.values())
        job = processes[0]
        if self.target.ranks:
            return sorted(set(self.target.ranks) - {process.rank for process in processes})
        if self.target.kind == "job" or self.target.name in (job.job_id, job.job_name):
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
        """Add the ranks to the capture, and return those to record. Raise if the search has failed."""
        capture = self._capture
        if not self._found:
            raise RankwatchError(self._not_found_message())
        found = [(node, process) for (node, _), process in self._found.items()]
        found.sort(key=lambda pair: (pair[1].job_name, pair[1].rank, pair[0]))
        nodes = sorted({node for node, _ in found})
        if self.target.kind == "pid" and len(nodes) > 1:
            raise RankwatchError(f"Nodes {nodes[0]} and {nodes[1]} both have a {self.target}: name the node.")
        jobs = {(process.job_id, process.job_name) for _, process in found}
        if len(jobs) == 1:
            capture.job_id, capture.job = jobs.pop()
        most = _PERIODIC_RANKS if capture.origin == Origin.PERIODIC else most_ranks(capture.request)
        if len(found) > most:
            capture.warnings.append(
                f"Only the first {most:,} of {len(found):,} ranks are captured. Name others as JOB:RANKS."
            )
            del found[most:]
        counts, subjects = Counter(process.rank for _, process in found), []
        for index, (node, process) in enumerate(found):
            label = f"rank{process.rank}" + (f"-p{index}" if counts[process.rank] > 1 else "")
            rank = RankCapture(label, process.rank, node, process.pid, process.job_name)
            capture.ranks.append(rank)
            if process.refusal:
                rank.state, rank.message = RankState.FAILED, process.refusal
            else:
                subject = Subject(node=node, pid=process.pid, incarnation=process.incarnation, label=label)
                subjects.append(subject)
        self._note_missing()
        return subjects

    def _note_missing(self) -> None:
        capture, missing = self._capture, self._missing()
        if self.target.ranks:
            reason = "No agent has this rank: it has ended, its node is unreachable, or the job has none."
            capture.ranks += [
                RankCapture(f"rank{rank}", rank, job=capture.job, state=RankState.FAILED, message=reason)
                for rank in missing or ()
            ]
        elif missing and capture.origin != Origin.PERIODIC:
            capture.warnings.append(f"No agent found these ranks: {rank_ranges(missing)}.")

    def _not_found_message(self) -> str:
        asked, answered = map(sum, zip((0, 0), *self._gateways.values(), strict=True))
        if not self._gateways:
            return (
                f"No gateway answered within {LIMIT_S:g} s. "
                "Check that one runs, its --console, and that its clock agrees with the console's."
            )
        if not asked:
            where = f" from node {self.node}" if self.node else ""
            return f"No agent is connected{where}. Check `rankwatch agent` there."
        if not answered:
            return f"No agent answered within {LIMIT_S:g} s, of {asked:,} that were asked."
        silent = f" {asked - answered:,} of {asked:,} agents did not answer." if asked > answered else ""
        if self._capture.request.past_s:
            return (
                f"No agent has stacks of {self.target} for that time.{silent} "
                "They are kept only in the `continuous` mode, and for as long as --stacks-minutes."
            )
        advice = (
            "For a process that is part of no job, run `rankwatch capture PID` on its node."
            if self.target.kind == "pid"
            else "`rankwatch top` lists the jobs."
        )
        return f"No agent watches {'' if self.target.ranks else 'a '}{self.target}.{silent} {advice}"
