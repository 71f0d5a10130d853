"""Makes the ranks of a simulated job die as a test says, and delivers its batches in real time."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

from rankwatch._internal.model.batches import key_of
from rankwatch.v1.anomaly_pb2 import Frame
from rankwatch.v1.events_pb2 import Batch, Exit, ProcessState, UncaughtException
from stream_processors.engine import Engine
from stream_processors.simulator import Fault, Scenario, runs
from tests.stream_processors.engine.feeding import feed, utc_ns

SECOND = 10**9
JOB = Scenario(layout="data", ranks=6, ranks_per_node=2, steps=40, step_s=0.5, clock_drift_ppm=0)
LOST_PEER = ("RuntimeError", "[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4011")
BUG = ("ValueError", "bad batch {0}\nsecond line")


@dataclass(frozen=True)
class Fate:
    """Times are true seconds after the job's last operation. With no `at`, the process lives on."""

    at: float | None = None
    status: int | None = None
    signal: int = 0
    raises: tuple[str, str] | None = None
    raised_at: float = 0.0
    signalled_at: float | None = None
    error_s: float = 0.0
    oom_kill: bool = False
    stop_signal_unknown: bool = False
    was_stopped: bool = False
    # As an agent of the first release, which sends only the state.
    old_agent: bool = False
    xid: tuple[float, int] | None = None


LIVES = Fate()


@functools.cache
def _stopping(scenario, watched_s):
    with mock.patch.object(runs, "_HUNG_S", watched_s):
        job = runs.run(scenario)
    return list(job.batches()), scenario.start_utc_s + job.step_starts[scenario.faults[-1].onset]


def dying(fates, others=LIVES, *, absent=None, watched_s=12, clock_errors=None, attempt=0, **changes):
    """Return the batches of a job that stops, and when it does in Unix seconds.

    The ranks in `absent`, by default all, never enter the next collective. `clock_errors` makes the clocks of
    some nodes wrong by some seconds, within a bound that every batch states.
    """
    scenario = replace(JOB, **changes)
    stop = Fault("hang", tuple(range(scenario.ranks) if absent is None else absent), onset=scenario.steps - 5)
    source, stopped_s = _stopping(replace(scenario, faults=(*scenario.faults, stop)), watched_s)
    stopped_s += scenario.step_s
    batches, gone = [], set()
    for original in source:
        if original.node in gone:
            continue
        batch = Batch.FromString(original.SerializeToString())
        batch.stream_id += attempt
        for process in batch.layout.processes:
            process.incarnation += attempt
            process.labels["gpu_uuid"] = f"GPU-{process.rank:04}"
            _apply(fates.get(process.rank, others), process, batch, stopped_s)
        if all(process.state > ProcessState.PROCESS_STATE_STOPPED for process in batch.layout.processes):
            gone.add(batch.node)
        if clock_errors:
            batch.clock.utc_offset_ns += round(clock_errors.get(batch.node, 0) * SECOND)
            batch.clock.error_ns = round(max(map(abs, clock_errors.values())) * SECOND)
        batches.append(batch)
    return sorted(batches, key=utc_ns), stopped_s


def _apply(fate, process, batch, stopped_s):
    def node_ns(after_s):
        return round(stopped_s * SECOND) + round(after_s * SECOND) - batch.clock.utc_offset_ns

    def has_come(after_s):
        return after_s is not None and node_ns(after_s) <= batch.end_ns

    if fate.xid and batch.start_ns < node_ns(fate.xid[0]) <= batch.end_ns:
        uuid = process.labels["gpu_uuid"]
        batch.device_events.add(time_ns=node_ns(fate.xid[0]), device_id=uuid, kind="xid", code=fate.xid[1])
    if has_come(fate.signalled_at):
        process.stop_signal_ns = node_ns(fate.signalled_at)
    if fate.raises and has_come(fate.raised_at):
        place = Frame(file="/work/train.py", line=42, function="step")
        kind, message = fate.raises
        raised = UncaughtException(
            time_ns=node_ns(fate.raised_at), type=kind, message=message, location=place
        )
        process.exception.CopyFrom(raised)
    if has_come(fate.at):
        process.state = ProcessState.PROCESS_STATE_EXITED + fate.oom_kill
        if not fate.old_agent:
            process.exit.CopyFrom(
                Exit(
                    time_ns=node_ns(fate.at),
                    error_ns=round(fate.error_s * SECOND),
                    status=fate.status,
                    signal=fate.signal,
                    oom_kill=fate.oom_kill,
                    stop_signal_unknown=fate.stop_signal_unknown,
                    was_stopped=fate.was_stopped,
                )
            )


def deliver(batches, then_s=15, *, engine=None, takeover_at_s=None):
    """Return each result with the Unix second by which it came. Time goes on after the last batch."""
    engine, results, fed = engine or Engine(), [], 0
    key, first_s = key_of(batches[0]), utc_ns(batches[0]) // SECOND
    for now_s in range(first_s + 1, utc_ns(batches[-1]) // SECOND + then_s):
        until = next((at for at in range(fed, len(batches)) if utc_ns(batches[at]) > now_s * SECOND), None)
        new = feed(batches[fed:until], engine, finish=False) + engine.advance(now_s * SECOND)
        results += [(now_s, result) for result in new]
        fed = len(batches) if until is None else until
        if takeover_at_s and now_s == int(takeover_at_s):
            saved, from_ns, engine = engine.checkpoint(key), engine.replay_from_ns(key), Engine()
            engine.restore(key, saved)
            assert not feed([each for each in batches[:fed] if utc_ns(each) >= from_ns], engine, finish=False)
    return results


def results_of(batches, *arguments, **keywords):
    return [result for _, result in deliver(batches, *arguments, **keywords)]
