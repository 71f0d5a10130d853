"""What a capture does to a job is no anomaly. The same events without the mark are one."""

import pytest

from stream_processors.simulator import Fault, Scenario, simulate
from tests.stream_processors.engine.feeding import feed, incidents, records, utc_ns


def marked(batches, first_s, last_s):
    """Only the second node is captured."""
    start_ns = utc_ns(batches[0])
    for batch in batches:
        batch.disturbed = batch.node == "sim-0001" and first_s <= (utc_ns(batch) - start_ns) / 1e9 <= last_s
    return batches


def job(fault, **scenario):
    return list(simulate(Scenario(ranks=4, ranks_per_node=2, steps=200, faults=(fault,), **scenario)))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("slow_host", (3,), 0.5, onset=80, until=130), "straggler"),
        (Fault("slowdown", (), 0.5, onset=80, until=130), "slowdown"),
        (Fault("leak", (3,), 1e8, onset=80, until=170), "memory_growth"),
    ],
)
def test_detectors_pass_over_a_capture(fault, kind):
    batches = job(fault, memory_every_s=1)
    assert [each.kind for each in incidents(feed(batches))] == [kind]
    assert incidents(feed(marked(batches, 70, 200))) == []


def test_a_hang_during_a_capture_is_raised_when_that_ends_and_dates_from_its_start():
    batches = job(Fault("hang", (3,), onset=60))
    [plain] = incidents(feed(batches))
    detected_s = plain.detected_at.seconds - utc_ns(batches[0]) / 1e9
    [later] = incidents(feed(marked(batches, 50, detected_s + 5)))
    assert later.detected_at.seconds >= plain.detected_at.seconds + 5
    assert (later.ranks, later.started_at) == ([3], plain.started_at)


def test_an_open_incident_stays_open_through_its_own_capture():
    batches = marked(job(Fault("slow_gpu", (3,), 0.3, onset=40)), 90, 140)
    assert {(each.kind, each.state) for each in records(feed(batches))} == {("straggler", "open")}


@pytest.mark.parametrize("last_s", [173, 178])
def test_a_leak_stays_open_whenever_a_long_capture_ends(last_s):
    batches = job(Fault("leak", (3,), 1e8, onset=40), memory_every_s=1)
    found = records(feed(marked(batches, 125, last_s)))
    assert {(each.kind, each.state) for each in found} == {("memory_growth", "open")}
