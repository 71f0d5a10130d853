"""A JAX rank that shuts down does not exit, because it waits for its peers to do the same."""

import numpy as np
import pytest

from rankwatch._internal.model.columns import pack, unpack
from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_CPU_USED_RATIO
from tests.stream_processors.engine.dying import BUG, LIVES, SECOND, Fate, deliver, dying

ALL = tuple(range(6))


def shutting_down(
    ranks, fates=None, others=LIVES, *, absent=None, cpu=0.0, sees_signals=True, sees_ends=True, watched_s=12
):
    """Return the batches of a job in which some ranks shut down, and when they do in Unix seconds."""
    batches, stopped_s = dying(fates or {}, others, absent=absent or ranks, watched_s=watched_s)
    for batch in batches:
        del batch.collectors[:]
        state = pb.COLLECTOR_STATE_OK if sees_signals else pb.COLLECTOR_STATE_DEGRADED
        batch.collectors.add(name="exits", state=state)
        shutdown_ns = round(stopped_s * SECOND) - batch.clock.utc_offset_ns
        if batch.end_ns < shutdown_ns:
            continue
        for process in batch.layout.processes:
            if process.rank in ranks:
                process.shutdown_ns = shutdown_ns
        count = len(batch.layout.processes)
        measure, value = np.full(count, MEASURE_CPU_USED_RATIO), np.full(count, cpu)
        batch.process_samples.CopyFrom(
            pack(pb.Samples, subject=np.arange(count), measure=measure, value=value)
        )
        progress = unpack(batch.progress)
        for membership, entered, completed in zip(
            progress["membership"], progress["entered"], progress["completed"], strict=True
        ):
            if entered > completed and batch.end_ns > shutdown_ns + 2 * SECOND:
                batch.waiting_calls.add(membership=membership, seq=completed + 1, op=pb.OP_ALL_REDUCE)
        if not sees_ends:
            batch.progress.ClearField("completed")
    return batches, stopped_s


def reports(batches, **keywords):
    return [(at_s, to_dict(each)) for at_s, each in deliver(batches, **keywords) if isinstance(each, Anomaly)]


@pytest.mark.parametrize("takeover_after_s", [None, 2, 5, 6, 9])
def test_a_rank_that_leaves_its_peers_waiting_has_crashed_within_ten_seconds(takeover_after_s):
    batches, left_s = shutting_down((3,), watched_s=25)
    [(at_s, record)] = reports(batches, takeover_at_s=takeover_after_s and left_s + takeover_after_s)
    assert (record["kind"], record["ranks"], record["cause"]) == ("crash", [3], "unknown")
    assert record["summary"] == "Rank 3 on sim-0001 left the job while peers still waited in a collective."
    assert at_s - left_s < 10


@pytest.mark.parametrize(
    "end", [Fate(10, signal=6), Fate(10, signal=15, signalled_at=10), Fate(10, signal=9)]
)
def test_the_later_end_of_the_job_does_not_change_the_crash(end):
    records = [record for _, record in reports(shutting_down((2, 3), others=end)[0])]
    assert {(each["kind"], *each["ranks"], each["cause"]) for each in records} == {("crash", 2, 3, "unknown")}


def test_the_probes_exception_is_kept():
    [(_, record)] = reports(shutting_down((3,), {3: Fate(raises=BUG, raised_at=-0.1)})[0])
    assert (record["ranks"], record["cause"]) == ([3], "exception")


NO_CRASH = {
    "rank 0 goes on saving": {"ranks": ALL[1:], "absent": ALL},
    "it is still computing its last step": {"ranks": (3,), "cpu": 0.9},
    "it waits for a stuck peer itself": {"ranks": (3,), "absent": (4,)},
    "it was cancelled": {"ranks": (3,), "fates": {3: Fate(signalled_at=-0.2)}},
    "it may have been cancelled": {"ranks": (3,), "sees_signals": False},
    "its peers finish a moment later": {"ranks": (3,), "others": Fate(1.5, status=0)},
    "its own collectives may not have ended": {"ranks": (3,), "sees_ends": False},
}


@pytest.mark.parametrize("case", NO_CRASH)
def test_a_shutdown_alone_is_no_crash(case):
    assert reports(shutting_down(**NO_CRASH[case])[0]) == []


def test_peers_that_wait_for_a_cancelled_rank_are_still_a_hang():
    batches, _ = shutting_down((3,), {3: Fate(signalled_at=-0.2)}, watched_s=30)
    assert {(record["kind"], *record["ranks"]) for _, record in reports(batches)} == {("hang", 3)}
