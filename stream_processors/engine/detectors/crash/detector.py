"""One incident for a job's crashes, however often it restarts.

It is not in `DETECTORS`, because it must also run while the job has no living rank.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Cause, Reason
from rankwatch.v1.events_pb2 import Batch
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.detectors.crash import wording
from stream_processors.engine.detectors.crash.attempt import Attempt
from stream_processors.engine.detectors.crash.attribution import Crash, Unexplained, attribute
from stream_processors.engine.detectors.crash.shutdowns import left_early
from stream_processors.engine.ingest.topology import ENDED, Ending
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.state_codec import Saved

NAME = "crash"
# The wait after the first failure. By then a cancellation has reached the other nodes too.
_SETTLE_S = 2.5
# A collective that times out ends, which looks like progress just before the ranks die.
_TIMEOUT_TO_DEATH_S = 5.0


class Crashes(Saved):
    """Only the job's evaluator calls it, and checkpoints it. Times are in job time."""

    attempt: Attempt = msgspec.field(default_factory=Attempt)
    # What was last concluded about this attempt: a crash, or a warning that its end is not explained.
    finding: Finding | None = None
    warning: str = ""
    ran_out_of_memory: bool = False
    # There is evidence that has not been judged.
    is_pending: bool = False

    # The incident's crashes in earlier attempts: how many, and how often each rank and node died first.
    earlier: int = 0
    by_rank: dict[str, int] = msgspec.field(default_factory=dict)
    by_node: dict[str, int] = msgspec.field(default_factory=dict)
    # While the incident is open: its last crash. After it has resolved: the time until which it can reopen.
    crashed: float | None = None
    reopens_until: float = -np.inf
    # Whether the job showed collectives when it crashed, and so must show them again to have recovered.
    had_collectives: bool = False
    restarted: float = -np.inf
    # The last progress, and the end of the last stall.
    moved: float = np.inf
    stalled: float = -np.inf

    def before_restart(self, job: JobState, now: float, hang: list[int] | None) -> Verdict | None:
        """Judge the attempt that a restart ends. The job's progress is already that of the next."""
        self._add(job.topology.earlier_endings, job, now, hang)
        return self.settle(job)

    def start_attempt(self, now: float) -> None:
        if self.finding:
            self.earlier += 1
            self.by_rank = dict(Counter(self.by_rank) + Counter(map(str, self.finding.ranks)))
            self.by_node = dict(Counter(self.by_node) + Counter(self.finding.nodes))
        self.attempt, self.finding, self.warning = Attempt(), None, ""
        self.ran_out_of_memory = self.is_pending = False
        self.restarted = self.moved = now

    def evaluate(
        self,
        job: JobState,
        batches: Sequence[Batch],
        now: float,
        hang: list[int] | None,
        thresholds: Thresholds,
        *,
        final: bool,
    ) -> Verdict | None:
        """`hang` has the culprits of the open hang, if there is one."""
        if now - self.moved >= thresholds.hang_after_s and len(job.topology.memberships.rank):
            self.stalled = now
        if job.made_progress or not len(job.topology.memberships.rank):
            self.moved = now
        attempt = self.attempt
        for batch in batches:
            if batch.device_events:
                attempt.add_gpu_faults(batch, job, now)
                self.is_pending |= attempt.noticed is not None
        self._add(job.topology.endings, job, now, hang)
        # After another rank's failure, a rank that shuts down has only lost its peer.
        if attempt.noticed is None and (leavers := left_early(job, batches)):
            attempt.add_early_leavers(leavers, job)
            self._notice(job, now, hang)
        if self.is_pending:
            if attempt.noticed is not None:
                attempt.trace_waits(job)
            if (final or not job.live.any() or self._has_settled(now)) and (verdict := self.settle(job)):
                return verdict
        if self.crashed is None:
            return None
        runs = attempt.noticed is None and job.live.any() and (job.made_progress or not self.had_collectives)
        if runs and now - max(self.crashed, self.restarted) >= thresholds.crash_recovered_after_s:
            self.crashed, self.reopens_until = None, now + thresholds.reopen_within_s
            return Verdict(ended={wording.SUBJECT: Reason.RECOVERED})
        return Verdict(unchanged={wording.SUBJECT})

    def _add(self, endings: Sequence[Ending], job: JobState, now: float, hang: list[int] | None) -> None:
        if endings:
            self.attempt.add(endings, job, now)
            self._notice(job, now, hang)

    def _notice(self, job: JobState, now: float, hang: list[int] | None) -> None:
        attempt, table = self.attempt, job.topology.table
        self.is_pending = True
        if attempt.noticed is None and attempt.first_failure() is not None:
            attempt.noticed, attempt.hang = now, hang
            attempt.was_stalled = now - self.stalled <= _TIMEOUT_TO_DEATH_S
            nodes = {
                rank: table.nodes[node]
                for rank, node, state in zip(table.ranks, table.node, table.state, strict=True)
                if state not in ENDED or str(rank) in attempt.deaths
            }
            attempt.size, attempt.watched = job.size, sorted(nodes)
            attempt.ranks_by_node = dict(Counter(nodes.values()))

    def _has_settled(self, now: float) -> bool:
        noticed, failed = self.attempt.noticed, self.attempt.first_failure()
        return (
            noticed is None or failed is None or (now > noticed and now >= min(failed, noticed) + _SETTLE_S)
        )

    def settle(self, job: JobState) -> Verdict | None:
        """Judge the evidence now, also if no more batches come. Return a verdict only if it is news."""
        if not self.is_pending:
            return None
        self.is_pending = False
        crash = attribute(self.attempt)
        self.warning = wording.unexplained(crash.death) if isinstance(crash, Unexplained) else ""
        if not isinstance(crash, Crash):
            return None
        if self.crashed is None and crash.started > self.reopens_until:
            self.earlier, self.by_rank, self.by_node = 0, {}, {}
        nodes = self._nodes(crash, job)
        of_rank = max((self.by_rank.get(str(rank), 0) for rank in crash.ranks), default=0)
        on_node = max((self.by_node.get(node, 0) for node in nodes), default=0)
        repeats = wording.Repeats(self.earlier + 1, of_rank + 1, on_node + 1)
        before, self.finding = self.finding, wording.describe(crash, self.attempt, nodes, repeats)
        raised = None if crash.is_follower else crash.death.raised
        self.ran_out_of_memory = self.finding.cause == Cause.OOM_KILLER or bool(
            raised and raised.is_out_of_memory
        )
        self.had_collectives = len(job.topology.memberships.rank) > 0 or (
            self.had_collectives and self.earlier > 0
        )
        self.crashed = crash.started
        if before and (before.summary, before.evidence) == (self.finding.summary, self.finding.evidence):
            return None
        return Verdict([self.finding])

    def _nodes(self, crash: Crash, job: JobState) -> list[str]:
        deaths = [self.attempt.deaths.get(str(rank)) for rank in crash.ranks]
        if all(deaths):
            return list(dict.fromkeys(death.node for death in deaths if death))
        return list(job.topology.node_names(job.topology.indexes(crash.ranks)))

    def went_on(self, job: JobState, now: float) -> bool:
        """Tell whether the other ranks have made a step without those that died, and start anew if so."""
        noticed, window = self.attempt.noticed, job.steps.window
        if (
            noticed is None
            or self.is_pending
            or not window.fresh
            or window["start"][-1] <= noticed + _SETTLE_S
        ):
            return False
        self.start_attempt(now)
        self.attempt.since = noticed + _SETTLE_S
        return True

    def explains_stall(self, job: JobState) -> bool:
        """Tell whether ranks may be waiting for one that crashed. No other detector then judges the job."""
        is_settling = self.is_pending and self.attempt.noticed is not None
        is_restarting = self.crashed is not None and bool(job.topology.table.awaited)
        return is_settling or (len(job.topology.memberships.rank) > 0 and (self.has_crashed or is_restarting))

    @property
    def has_crashed(self) -> bool:
        return self.finding is not None

    def warnings(self) -> list[str]:
        return [self.warning] if self.warning and not self.has_crashed else []

    def may_restart(self, now: float, thresholds: Thresholds) -> bool:
        """Tell whether the incident of a job that is gone must stay open."""
        return self.crashed is not None and now - self.crashed < thresholds.crash_restart_within_s
