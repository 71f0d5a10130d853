"""Evaluates one job: updates its state, runs the detectors, and notices when it restarts or ends."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from rankwatch._internal.model.kinds import traits
from rankwatch._internal.model.limits import MAX_NODES_PER_JOB, check_limit
from rankwatch._internal.model.thresholds import OFF, Thresholds
from rankwatch.anomalies import Anomaly, Kind, Reason
from rankwatch.v1.events_pb2 import Batch, Job, ProcessState
from rankwatch.v1.summary_pb2 import JobSummary, Summary
from stream_processors.engine.detectors import gpu_faults
from stream_processors.engine.detectors.base import Verdict, View
from stream_processors.engine.detectors.crash import detector as crash
from stream_processors.engine.detectors.slowdown import small_rise_warning
from stream_processors.engine.evaluators.base import Evaluator, Result, crossed
from stream_processors.engine.evaluators.checkpoints import Checkpoint, JobCheckpoint, Lifecycle
from stream_processors.engine.evaluators.detector_chain import DetectorChain
from stream_processors.engine.evaluators.restarts import follow_restart
from stream_processors.engine.ingest.coalescing import MAX_NODES, Coalescer, LastEvaluation
from stream_processors.engine.ingest.reorder_buffer import MAX_REPLAY_NS
from stream_processors.engine.ingest.topology import RankTable, is_ending
from stream_processors.engine.results import summaries
from stream_processors.engine.results.incidents import Context
from stream_processors.engine.results.running_state import running_state
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.state.stall_snapshot import StallSnapshot
from stream_processors.engine.steps.baseline import BASELINE_STEPS, StepBaseline
from stream_processors.engine.steps.step_window import WINDOW_STEPS

# Enough to fit the clocks again, and to find a period.
_MIN_REPLAY_S = 30.0


class JobEvaluator(Evaluator):
    def __init__(self, job: Job, thresholds: Thresholds, epoch_ns: int, *, summarise: bool = True) -> None:
        super().__init__(thresholds, epoch_ns)
        self._summarise = summarise
        self.job = Job()
        self.job.CopyFrom(job)
        self.state = JobState(RankTable(), epoch_ns, thresholds)
        self._baseline = StepBaseline()
        # From a checkpoint, until its replay is over.
        self._stall: StallSnapshot | None = None
        self._life = Lifecycle()
        self._detectors = DetectorChain()
        self._crashes = crash.Crashes()
        self._no_data_sent_ns = 0
        self._coalescer = Coalescer(job.id, thresholds)
        self._nodes: set[str] = set()

    def admit(self, batch: Batch) -> None:
        if batch.node not in self._nodes:
            check_limit("nodes", "the job", len(self._nodes) + 1, MAX_NODES_PER_JOB)
            self._nodes.add(batch.node)

    def _due(self, *, flush: bool) -> Iterator[tuple[int, list[Batch]]]:
        for boundary, batches in self.buffer.due(flush=flush):
            if boundary <= self.evaluated_ns:
                yield boundary, batches
            else:
                yield from self._coalescer.add(boundary, batches, self._last_evaluation)
        if flush:
            yield from self._coalescer.release()

    def _last_evaluation(self) -> LastEvaluation | None:
        """Return how the last evaluation went, or None if the next one must not be postponed."""
        may_wait = self.overloaded and self.evaluated_ns and len(self._nodes) <= MAX_NODES
        if not may_wait or self._life.needs_evaluation:
            return None
        window, cutter = self.state.steps.window, self.state.steps.cutter
        return LastEvaluation(window.step_time(BASELINE_STEPS), cutter.mark if cutter else None)

    def _refill(self, boundary_ns: int, batches: Sequence[Batch]) -> None:
        self.state.update(batches, (boundary_ns - self.epoch_ns) / 1e9, final=False)

    def _evaluate(self, before_ns: int, batches: Sequence[Batch]) -> Iterator[Result]:
        self.job.CopyFrom(batches[-1].job)
        self._life.dropped_events += sum(batch.dropped_events for batch in batches)
        self._no_data_sent_ns = 0
        was_ended = self._life.ended
        yield from self._run_detectors(batches)
        if not self._summarise or (was_ended and self._life.ended):
            return
        if crossed(before_ns, self.evaluated_ns, summaries.DETAIL_EVERY_S):
            yield from summaries.of_ranks(self.state, self.job.id, self.job.name, self.now, self.evaluated_ns)
        if self._life.ended or crossed(before_ns, self.evaluated_ns, summaries.JOB_EVERY_S):
            yield self.summary()

    def _run_detectors(
        self, batches: Sequence[Batch], *, final: bool = False, recording_ended: bool = False
    ) -> Iterator[Anomaly]:
        state, life, incidents, now = self.state, self._life, self.incidents, self.now
        self._end_replay()
        samples, replaced = state.update(batches, now, final=final)
        life.dropped_events += state.refused
        life.ended = bool(state.topology.ended.any() and not state.live.any())
        context = self.context(self.evaluated_ns)
        if state.topology.restarted:
            life.restarts, life.restarted = life.restarts + 1, now
            yield from self._publish_crash(self._crashes.before_restart(state, now, self._hang()), context)
            yield from self._close_attempt(batches, context)
            self._crashes.start_attempt(now)
            self._baseline.restart()
        if state.graph_mode_changed:
            self._baseline.restart()
        yield from self._device_faults(batches, context)
        verdict = self._crashes.evaluate(state, batches, now, self._hang(), self.thresholds, final=final)
        yield from self._publish_crash(verdict, context)
        went_on = self._crashes.went_on(state, now)
        life.replaced = sorted({*life.replaced, *replaced}) if replaced else life.replaced
        if len(departed := follow_restart(state, now - life.restarted, went_on=went_on)):
            # Every array by rank gets new indexes, so the state and the detectors start afresh.
            state = self.state = JobState(state.topology.without(departed), self.epoch_ns, self.thresholds)
            self._detectors = DetectorChain()
            self._baseline.restart()
            samples, life.replaced = state.update(batches, now, final=final)
            context = self.context(self.evaluated_ns)
        self.job.world_size = state.world_size
        self.buffer.complete = 0 < state.world_size <= int(np.count_nonzero(state.live))
        self.buffer.await_only(state.topology.current_nodes)

        if life.ended:
            yield from self._close_attempt(batches, context)
            return
        if self._crashes.explains_stall(state) and self.thresholds.severity.get(Kind.CRASH) != OFF:
            life.needs_evaluation = True
            return
        replaced, life.replaced = life.replaced, []
        view = View(
            now,
            self.evaluated_ns / 1e9,
            self.thresholds,
            state,
            self._baseline,
            samples,
            replaced,
            recording_ended,
            incidents.open_subjects,
            job_name=self.job.name or self.job.id,
        )
        yield from self._detectors.run(view, incidents, context)
        window = state.steps.window
        # If no step finished, keep the previous `needs_evaluation` flag.
        life.needs_evaluation = view.needs_evaluation or (
            life.needs_evaluation and not window.fresh and state.made_progress
        )
        if window.fresh:
            by_ranks = (view.explained or 1.0) if len(view.suspects) else 0.0
            self._baseline.update(window, has_incident=bool(view.explained or by_ranks), explained=by_ranks)
        yield from incidents.expire(
            context, float(np.fmax(self.thresholds.lost_after_s, 5 * self._baseline.usual_s))
        )

    def _end_replay(self) -> None:
        if self._stall:
            self._stall.after_replay(self.state)
            self._stall = None

    def _hang(self) -> list[int] | None:
        """Return the culprits of the open hang, or None if there is no hang."""
        subjects = self.incidents.open_subjects(self._detectors.hang.name)
        return [rank for ranks in subjects.values() for rank in ranks] if subjects else None

    def _publish_crash(self, verdict: Verdict | None, context: Context) -> Iterator[Anomaly]:
        if verdict:
            yield from self.incidents.apply(crash.NAME, verdict, context)
            if verdict.findings and self.incidents.open_subjects(crash.NAME):
                # A GPU's fault is not over because it has ended the job.
                keep, ran_out = (crash.NAME, gpu_faults.NAME), self._crashes.ran_out_of_memory
                yield from self.incidents.close(Reason.CRASHED, context, out_of_memory=ran_out, keep=keep)

    def _close_attempt(self, batches: Sequence[Batch], context: Context) -> Iterator[Anomaly]:
        """Resolve the incidents of processes that have ended. A crash stays open."""
        states = self.state.topology.table.state + [p.state for b in batches for p in b.layout.processes]
        return self.incidents.close(
            Reason.CRASHED if self._crashes.has_crashed else Reason.JOB_ENDED,
            context,
            out_of_memory=ProcessState.PROCESS_STATE_OUT_OF_MEMORY in states,
            keep=(crash.NAME,),
        )

    def context(self, now_ns: int) -> Context:
        return Context(now_ns, self.epoch_ns, self.job.id, self.job.name, self.state.size, self._annotate)

    def _annotate(self, record: Anomaly) -> None:
        topology = self.state.topology
        record.labels.update({**self.job.labels, **topology.shared_labels(topology.indexes(record.ranks))})
        if traits(record.kind).uses_timing and self.state.timing:
            # A finding from a device-timing window keeps its own timing after the window ends.
            if "timing" not in record.evidence.fields:
                record.evidence["timing"] = self.state.timing
            if unseen := summaries.blind_spots(self.state, str(record.evidence["timing"])):
                record.evidence["not_seen"] = " ".join(unseen)

    def summary(self, silent_as: str = "", time_ns: int = 0) -> Summary:
        """Return the job's summary. `silent_as` is the state to report if its batches have stopped."""
        state, deliveries = self.state, self.buffer.deliveries
        self._end_replay()
        step = state.last_steps.length
        job = JobSummary(
            job=self.job,
            state=silent_as or self._job_state(),
            restarts=self._life.restarts,
            ranks_reporting=0 if silent_as else int(state.live.sum()),
            steps=self._baseline.total_steps,
            step_time_s=step if np.isfinite(step) else None,
            timing=state.timing or None,
            open_anomalies=self.incidents.open_count(),
            clocks=summaries.clocks(state),
            warnings=summaries.warnings(state),
            late_batches=deliveries.late,
            repeated_batches=deliveries.repeated,
            missing_batches=deliveries.missing,
            dropped_events=self._life.dropped_events,
            slower_since_utc_ns=self._slower_since_ns(),
            replays_graphs=state.replays_graphs,
            loss_judged=state.gauges.sees_loss,
        )
        job.warnings[:0] = self._crashes.warnings()
        if job.state == "unmeasured":
            job.warnings.extend(summaries.hang_hint(state, self.job.id))
        elif job.state == "stalled":
            job.warnings.insert(0, self._detectors.hang.warning)
        elif job.state in ("healthy", "partial") and job.slower_since_utc_ns:
            job.warnings[:0] = small_rise_warning(state, self._baseline.usual_s, self.job.name or self.job.id)
        return Summary(
            format_version=summaries.FORMAT_VERSION, time_utc_ns=time_ns or self.evaluated_ns, job=job
        )

    def _slower_since_ns(self) -> int:
        since = self._detectors.slowdown.state.slower_since
        # A third of the time that a slowdown must last is enough to ignore a short disturbance.
        lasted = self.now - since >= self.thresholds.slowdown_persist_s / 3
        return self.epoch_ns + round(since * 1e9) if lasted else 0

    def _job_state(self) -> str:
        if self._life.ended:
            return "ended"
        if self.incidents.open_count():
            return "anomalous"
        return running_state(self.state, self._detectors.hang, self.thresholds, self.now)

    def on_no_data(self, silent_ns: int) -> Iterator[Result]:
        """Report `no_data`, and later `lost`. Missing data alone is never reported as a hang."""
        thresholds = self.thresholds
        lost = silent_ns >= thresholds.lost_after_s * 1e9
        if silent_ns < min(thresholds.lateness_s * 1e9, thresholds.lost_after_s * 1e9):
            return
        for boundary, batches in self._coalescer.release():
            before, self.evaluated_ns = self.evaluated_ns, boundary
            yield from self._evaluate(before, batches)
        # The last batches of a job that has ended have no later ones to push the watermark past them.
        held = self.buffer.pending()
        if lost or any(batch.device_events or any(map(is_ending, batch.layout.processes)) for batch in held):
            yield from self.run(flush=True)
        topology, now_ns = self.state.topology, self.evaluated_ns + silent_ns
        yield from self._publish_crash(self._crashes.settle(self.state), self.context(self.evaluated_ns))
        self.expired = lost
        if self._life.ended:
            yield from self._hold_crash(now_ns)
        elif silent_ns < thresholds.silent_after_s * 1e9:
            return
        elif topology.ended.any():
            # Some ranks were seen to exit and the rest fell silent with them, as when a job is cancelled.
            self._life.ended = True
            yield from self._close_attempt((), self.context(now_ns))
            yield self.summary("ended", now_ns)
            yield from self._hold_crash(now_ns)
        elif lost:
            yield from self.incidents.close(Reason.DATA_LOST, self.context(now_ns))
            yield self.summary("lost", now_ns)
        elif self.evaluated_ns and crossed(self._no_data_sent_ns, now_ns, summaries.DETAIL_EVERY_S):
            self._no_data_sent_ns = now_ns
            yield self.summary("no_data", now_ns)

    def _hold_crash(self, now_ns: int) -> Iterator[Result]:
        """Keep an ended job for as long as its crash stays open."""
        if not (self.expired and self.incidents.open_count()):
            return
        context = self.context(now_ns)
        self.expired = not self._crashes.may_restart(context.now, self.thresholds)
        if self.expired:
            yield from self.incidents.close(Reason.JOB_ENDED, context)
            yield self.summary("ended", now_ns)

    def finish(self, *, recording_ended: bool) -> Iterator[Result]:
        """Evaluate the last steps, and publish the final figures of the incidents that are still open."""
        yield from self.run(flush=True)
        if self.evaluated_ns and not self._life.ended:
            yield from self._run_detectors((), final=True, recording_ended=recording_ended)
            yield from self.incidents.flush(self.context(self.evaluated_ns))
            yield self.summary()

    def replay_span_ns(self) -> int:
        span_s = np.fmax(_MIN_REPLAY_S, (WINDOW_STEPS + 4) * self.state.steps.window.step_time())
        return min(int(span_s * 1e9) + self._coalescer.longest_ns * self.overloaded, MAX_REPLAY_NS)

    def save(self) -> JobCheckpoint:
        steps = self.state.steps
        return JobCheckpoint(
            **msgspec.structs.asdict(super().save()),
            job=self.job,
            members=self.state.topology.table,
            baseline=self._baseline,
            life=self._life,
            detectors=self._detectors.save(),
            reference_rank=steps.cutter.reference_rank if steps.cutter else steps.restored_reference,
            stall=self._stall or StallSnapshot.of(self.state),
            crashes=self._crashes,
        )

    def load(self, saved: Checkpoint) -> None:
        assert isinstance(saved, JobCheckpoint)
        super().load(saved)
        self.state = JobState(saved.members, self.epoch_ns, self.thresholds)
        self.state.steps.restored_reference = saved.reference_rank
        self._nodes = set(saved.members.nodes)
        self._baseline, self._life, self._stall = saved.baseline, saved.life, saved.stall
        if saved.stall:
            saved.stall.before_replay(self.state)
        self._detectors.load(saved.detectors)
        self._crashes = saved.crashes
