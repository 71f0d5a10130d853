"""Late, repeated and wrongly dated batches."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Anomaly
from rankwatch.v1.events_pb2 import Batch
from stream_processors.engine import Engine
from stream_processors.engine.ingest.reorder_buffer import SECOND_NS, ReorderBuffer
from stream_processors.simulator import Fault, Scenario, simulate
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, utc_ns, verdicts
from tests.stream_processors.engine.idle_node import idle_node

HEALTHY = Scenario(ranks=12, ranks_per_node=4, steps=150)
SLOW = replace(HEALTHY, steps=70, faults=(Fault("slow_gpu", (5,), 0.3, 20),))
NODES = ["sim-0000", "sim-0001", "sim-0002"]


def at(seconds):
    return round((HEALTHY.start_utc_s + seconds) * SECOND_NS)


def deliver(arrivals):
    """Feed (time of arrival, batch) in the order of arrival."""
    engine = Engine()
    results = [
        result
        for received_ns, batch in sorted(arrivals, key=lambda pair: pair[0])
        for result in engine.ingest(batch, received_ns)
    ]
    return results + engine.finish()


def held_back(batches, since_s, until_s):
    """The arrivals if each node is cut off until its own time, and then sends 100 batches a second."""
    for batch in batches:
        made_ns = utc_ns(batch)
        backlog_ns = at(until_s[batch.node]) + (made_ns - at(since_s)) // 100
        yield max(made_ns, backlog_ns) if made_ns > at(since_s) else made_ns, batch


def misdated(arrivals, node, days):
    for received_ns, batch in arrivals:
        if batch.node == node:
            batch.clock.utc_offset_ns += round(days * 86_400) * SECOND_NS
            batch.clock.ClearField("error_ns")
        yield received_ns, batch


def test_nodes_that_return_from_an_outage_seconds_apart_are_judged_together():
    batches = list(simulate(replace(HEALTHY, faults=(Fault("slow_gpu", (5,), 0.3, 50, 90),))))
    results = deliver(held_back(batches, 30, dict(zip(NODES, (130, 139, 135), strict=True))))
    assert records(results) == records(feed(batches)) != []
    assert job_summaries(results)[-1].late_batches == 0


def test_batches_that_overtook_others_as_kafka_went_down_wait_for_them():
    batches = list(simulate(SLOW))
    overtaking = [(utc_ns(batch), batch) for batch in batches if at(34) < utc_ns(batch) < at(44)]
    results = deliver([*overtaking, *held_back(batches, 30, dict.fromkeys(NODES, 50))])
    assert job_summaries(results)[-1].late_batches == 0


@pytest.mark.parametrize("returns_s", [(130, 160, 130), (160, 130, 160), (90, 30, 125)])
def test_a_backlog_raises_no_hang_however_late_each_node_sends_it(returns_s):
    results = deliver(held_back(simulate(HEALTHY), 30, dict(zip(NODES, returns_s, strict=True))))
    assert records(results) == []
    last = job_summaries(results)[-1]
    assert (last.state, last.missing_batches, last.late_batches > 0) == ("healthy", 0, True)


@pytest.mark.parametrize("days", [-20_000, -0.001, 1])
@pytest.mark.parametrize("node", NODES[:2])
def test_a_wild_clock_neither_moves_nor_holds_back_its_job(node, days):
    [expected] = incidents(feed(simulate(SLOW)))
    engine, found = Engine(), []
    for received_ns, batch in misdated(((utc_ns(batch), batch) for batch in simulate(SLOW)), node, days):
        found += [(received_ns, record) for record in records(engine.ingest(batch, received_ns))]
    assert verdicts(incidents([record for _, record in found])) == [("straggler", [5])]
    received_ns, first = found[0]
    assert 0 <= received_ns - first.detected_at.ToNanoseconds() < 5 * SECOND_NS
    assert abs(first.detected_at.seconds - expected.detected_at.seconds) < 10
    assert abs(first.started_at.seconds - expected.started_at.seconds) < 10


def test_a_clock_in_the_future_makes_no_other_nodes_backlog_late():
    arrivals = held_back(simulate(HEALTHY), 30, dict(zip(NODES, (131, 130, 131), strict=True)))
    results = deliver(misdated(arrivals, NODES[1], 1))
    assert records(results) == []
    assert job_summaries(results)[-1].late_batches == 0


def test_losses_are_counted_once_across_a_restore():
    batches = [batch for batch in simulate(HEALTHY) if (batch.node, batch.sequence % 40) != (NODES[0], 5)]
    batches = [copy for batch in batches for copy in [batch] * (1 + (batch.sequence % 10 == 0))]
    engine, successor, key = Engine(), Engine(), key_of(batches[0])
    feed([batch for batch in batches if utc_ns(batch) < at(130)], engine, finish=False)
    successor.restore(key, engine.checkpoint(key))
    resumed = feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    for results in (resumed, feed(batches)):
        last = job_summaries(results)[-1]
        assert last.missing_batches == len(list(simulate(HEALTHY))) - len(
            {(b.node, b.sequence) for b in batches}
        )
        assert last.repeated_batches == len(batches) - len({(b.node, b.sequence) for b in batches})


def tick(node, number, stream=0):
    return Batch(node=node, stream_id=stream, sequence=number, end_ns=(number + 1) * SECOND_NS)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60))
def test_each_sequence_number_is_taken_once_in_any_order(numbers):
    buffer = ReorderBuffer(Thresholds())
    for number in numbers:
        buffer.add(tick("n", number), 100 * SECOND_NS)
    assert sorted(batch.sequence for batch in buffer.pending()) == sorted(set(numbers))
    assert buffer.deliveries.repeated == len(numbers) - len(set(numbers))
    assert buffer.deliveries.missing == len(set(range(numbers[0], max(numbers))) - set(numbers))


@pytest.mark.parametrize(
    ("complete", "numbers", "released_s"),
    [(True, [0, 1, 2, 3, 4, 5, 6], 6), (False, range(7), 4), (True, [0, 1, 2, 3, 4, 6], 4)],
)
def test_a_boundary_that_every_node_has_passed_waits_for_nothing(complete, numbers, released_s):
    buffer = ReorderBuffer(Thresholds())
    buffer.complete = complete
    for number in range(7):
        for node in ("a", "b") if number in numbers else ("a",):
            buffer.add(tick(node, number), (number + 1) * SECOND_NS)
            list(buffer.due())
    assert buffer.released_ns == released_s * SECOND_NS


def test_what_it_holds_is_bounded():
    buffer = ReorderBuffer(Thresholds())
    buffer.add(tick("behind", 0), 2000 * SECOND_NS)
    for number in range(1000):
        buffer.add(tick("restarting", number, stream=number), 2000 * SECOND_NS)
        list(buffer.due())
    assert len(list(buffer.pending())) == 300
    assert len(buffer._nodes["restarting"].streams) == 8


def test_a_quiet_node_that_has_lost_a_batch_is_still_judged_in_time():
    batches, engine = idle_node(1_800_000_000, 120, xid_at_s=100), Engine()
    del batches[6]
    delays_s = {"fault": [], "summary": []}
    for batch in batches:
        for result in feed([batch], engine, finish=False):
            kind = "fault" if isinstance(result, Anomaly) else "summary"
            time_ns = result.started_at.ToNanoseconds() if kind == "fault" else result.time_utc_ns
            delays_s[kind].append((utc_ns(batch) - time_ns) / 1e9)
    assert delays_s["fault"] == [2]
    assert len(delays_s["summary"]) >= 11
    assert max(delays_s["summary"]) <= 15
