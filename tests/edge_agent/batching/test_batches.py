from itertools import pairwise

import numpy as np

from edge_agent.batching.batches import Batcher, Observation
from edge_agent.collector import (
    DeviceReading,
    GroupProgress,
    JobIdentity,
    Membership,
    Rank,
    RankReading,
    Tick,
)
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import decode_batch
from rankwatch._internal.model.columns import unpack, unpack_all
from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_GPU_TEMPERATURE_CELSIUS, MEASURE_HOST_MEMORY_BYTES

JOB_A, JOB_B = JobIdentity("a", "job-a", 4, {"user": "ann"}), JobIdentity("b", "job-b", 1)
A0, A1, B0 = Rank(10, 1, 0, JOB_A), Rank(11, 2, 1, JOB_A), Rank(12, 3, 0, JOB_B)
MEMBERSHIP = Membership("gloo", "0", "", 1, 4, pb.TIMING_BLOCKING)
HEALTH = [pb.CollectorHealth(name="memory", state=pb.COLLECTOR_STATE_OK)]


def batches(batcher, readings, second=0, devices=None, states=None):
    """Return a tick's batches as the gateway reads them."""
    tick = Tick(second * NS_PER_S, (second + 1) * NS_PER_S, readings, devices or {})
    states = dict.fromkeys(readings, pb.PROCESS_STATE_RUNNING) | (states or {})
    made = batcher.batches(Observation(tick, states, HEALTH), pb.Clock(utc_offset_ns=10**18))
    return [decode_batch(batch.SerializeToString()) for batch in made]


def rows(count, **columns):
    times = np.linspace(0, NS_PER_S - 10, count).astype(np.int64)
    return {"op": np.full(count, pb.OP_SEND), "start_ns": times, "end_ns": times + 5} | columns


def test_a_capture_of_one_rank_marks_its_job_and_no_other():
    made = batches(Batcher("n1"), {A0: RankReading(), A1: RankReading(disturbed=True), B0: RankReading()})
    assert [batch.job.id for batch in made if batch.disturbed] == [JOB_A.id]


def test_each_job_has_a_batch_and_so_has_the_node():
    busy = RankReading(
        samples={MEASURE_HOST_MEMORY_BYTES: 5e9},
        operations={MEMBERSHIP: rows(2, seq=np.array([7, 8]))},
        progress={MEMBERSHIP: GroupProgress(9, 8)},
        marks=[(pb.MARK_STEP, 123)],
        labels={"gpu_index": "3"},
        dropped_events=2,
        partial=True,
    )
    first, second, node = batches(Batcher("n1"), {A1: busy, B0: RankReading(), A0: RankReading()})
    assert (first.job.name, first.job.world_size, dict(first.job.labels)) == ("job-a", 4, {"user": "ann"})
    assert [(each.rank, dict(each.labels)) for each in first.layout.processes] == [
        (0, {}),
        (1, {"gpu_index": "3"}),
    ]
    assert [(each.process, each.group_rank) for each in first.layout.memberships] == [(1, 1)]
    assert unpack(first.operations)["seq"].tolist() == [7, 8]
    assert [column.tolist() for column in unpack(first.progress).values()] == [[0], [9], [8], [-1], [0]]
    assert [column.tolist() for column in unpack(first.marks).values()] == [[1], [pb.MARK_STEP], [123]]
    assert unpack(first.process_samples)["subject"].tolist() == [1]
    assert (first.partial, first.dropped_events, second.partial) == (True, 2, False)
    assert second.job.id == "b"
    assert not node.HasField("job")
    assert list(node.collectors) == list(first.collectors) == HEALTH


def test_sources_that_give_different_columns_share_a_batch():
    other = MEMBERSHIP._replace(source="probe")
    reading = RankReading(
        operations={MEMBERSHIP: rows(1, peer=np.array([2])), other: rows(1, seq=np.array([5]))}
    )
    operations = unpack(batches(Batcher("n1"), {A1: reading})[0].operations)
    assert (operations["peer"].tolist(), operations["seq"].tolist()) == ([2, -1], [-1, 5])


def test_a_stream_counts_up_and_a_job_that_returns_has_a_new_one():
    batcher = Batcher("n1")
    made = [batches(batcher, {B0: RankReading()} if second != 2 else {}, second) for second in range(4)]
    jobs, nodes = [tick[0] for tick in made if len(tick) == 2], [tick[-1] for tick in made]
    assert [batch.sequence for batch in jobs] == [0, 1, 0]
    assert jobs[0].stream_id == jobs[1].stream_id != jobs[2].stream_id
    assert [(batch.stream_id, batch.sequence) for batch in nodes] == [
        (nodes[0].stream_id, n) for n in range(4)
    ]


def test_a_device_event_goes_to_the_node_and_to_the_jobs_on_that_device():
    xid = pb.DeviceEvent(device_id="GPU-1", kind="xid", code=79)
    gpu = DeviceReading(pb.Device(id="GPU-1", kind="gpu"), {MEASURE_GPU_TEMPERATURE_CELSIUS: 80}, [xid])
    readings = {A0: RankReading(device_ids={"GPU-1"}), B0: RankReading(device_ids={"GPU-2"})}
    user, bystander, node = batches(Batcher("n1"), readings, devices={"GPU-1": gpu})
    assert list(user.device_events) == list(node.device_events) == [xid]
    assert not bystander.device_events
    assert list(node.layout.devices[0].jobs) == ["job-a"]
    assert unpack(node.device_samples)["value"].tolist() == [80]


def test_a_batch_that_is_too_large_is_split_with_nothing_lost():
    sent = rows(120_000)
    reading = RankReading(
        {MEASURE_HOST_MEMORY_BYTES: 1},
        {MEMBERSHIP: sent},
        {MEMBERSHIP: GroupProgress(3, 3)},
        dropped_events=4,
    )
    *parts, _ = batches(Batcher("n1"), {A1: reading}, states={A1: pb.PROCESS_STATE_EXITED})
    assert len(parts) > 2
    assert [part.sequence for part in parts] == list(range(len(parts)))
    assert (parts[0].start_ns, parts[-1].end_ns) == (0, NS_PER_S)
    assert all(early.end_ns == late.start_ns for early, late in pairwise(parts))
    ends = unpack_all(pb.Operations, [part.operations for part in parts])[0]["end_ns"]
    assert np.array_equal(ends, sent["end_ns"])
    for part in parts:
        last, ends = part is parts[-1], unpack(part.operations)["end_ns"]
        assert part.start_ns <= ends.min() <= ends.max() <= part.end_ns
        assert unpack(part.progress)["entered"].tolist() == [3]
        assert (part.layout.processes[0].state == pb.PROCESS_STATE_EXITED) == last
        assert (bool(part.process_samples.value), part.dropped_events) == (last, 4 * last)


def test_a_very_busy_group_is_thinned():
    reading = RankReading(operations={MEMBERSHIP: rows(3000, seq=np.arange(3000))})
    operations = unpack(batches(Batcher("n1"), {A1: reading})[0].operations)
    assert len(operations["seq"]) < 300
    assert operations["folded_ns"].sum() > 5 * 2500


def test_readings_that_fit_no_batch_cost_only_that_batch_and_leave_a_gap():
    batcher = Batcher("n1")
    made = batches(batcher, {A0: RankReading(labels={"pod": None}), B0: RankReading()})
    assert [batch.job.id for batch in made] == ["b", ""]
    assert batches(batcher, {A0: RankReading()}, 1)[0].sequence == 1


def test_a_quiet_node_reports_every_five_seconds_and_at_once_with_news():
    batcher, made = Batcher("n1"), []
    for second in range(30):
        gpu = DeviceReading(pb.Device(id="GPU-1"), {MEASURE_GPU_TEMPERATURE_CELSIUS: second})
        if second == 6:
            gpu.samples[MEASURE_HOST_MEMORY_BYTES] = 7
        if second == 17:
            gpu.events.append(pb.DeviceEvent(device_id="GPU-1", kind="xid", code=79))
        made += batches(batcher, {}, second, {"GPU-1": gpu})
    by_end = {batch.end_ns // NS_PER_S: batch for batch in made}
    assert list(by_end) == [1, 2, 3, 4, 5, 10, 15, 18, 19, 20, 21, 22, 27]
    assert [(b.start_ns, b.sequence) for b in made[1:]] == [(a.end_ns, a.sequence + 1) for a in made[:-1]]
    assert [end for end, batch in by_end.items() if batch.device_events] == [18]
    # A measure that was read in only one of the ticks is not lost.
    assert [unpack(by_end[end].device_samples)["value"].tolist() for end in (10, 15)] == [[9, 7], [14]]
