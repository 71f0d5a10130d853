"""What a dump says of the GPU's queue, in the cases that are hard to stop a real job in."""

import pytest

from edge_agent.probe import wire
from edge_agent.probe.always_on.flight_records import FlightRecord, GpuQueue


def entry(name, collective, message=0, state="completed"):
    return {
        "pg_id": 0,
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": collective,
        "p2p_seq_id": message,
        "is_p2p": name.startswith(("send", "recv")),
        "state": state,
        "retired": state == "completed",
        "input_sizes": [] if name == "coalesced" else [[2, 3]],
        "input_dtypes": [] if name == "coalesced" else ["BFloat16"],
    }


def batch(message, state):
    parts = [entry(name, 1, message, "scheduled") for name in ("send 1->0", "recv 1<-2")]
    return [*parts, entry("coalesced", 1, message, state)]


DONE = entry("all_reduce", 1)
CASES = {
    "untimed": (
        [DONE, entry("all_reduce", 2, state="scheduled")],
        (2, -1, 1),
        GpuQueue(wire.QUEUE_PENDING, 2),
    ),
    "timed": (
        [DONE, entry("all_reduce", 2, state="scheduled")],
        (2, 1, 1),
        GpuQueue(wire.QUEUE_NOT_STARTED, 2),
    ),
    "captured in a graph": (
        [DONE, entry("all_reduce", 2, state="scheduled")],
        (1, 1, 1),
        GpuQueue(wire.QUEUE_EMPTY),
    ),
    "parts of a finished batch": ([DONE, *batch(5, "completed")], (5, 5, 5), GpuQueue(wire.QUEUE_EMPTY)),
    "a batch with the number of a finished collective": (
        [DONE, *batch(1, "started")],
        (1, 1, 1),
        GpuQueue(wire.QUEUE_STARTED, None, 2),
    ),
    "a receive that a send has passed": (
        [entry("recv 1<-3", 0, 1, "started"), entry("send 1->0", 0, 2)],
        (2, 2, 2),
        GpuQueue(wire.QUEUE_STARTED, None, 3),
    ),
    "the same untimed, or in a graph": (
        [entry("recv 1<-3", 0, 1, "scheduled"), entry("send 1->0", 0, 2)],
        (2, -1, 2),
        GpuQueue(wire.QUEUE_UNSPECIFIED),
    ),
    "pushed out of the buffer": ([], (9, -1, 8), GpuQueue(wire.QUEUE_UNSPECIFIED)),
}


@pytest.mark.parametrize(("entries", "numbers", "expected"), CASES.values(), ids=CASES)
def test_the_queue(entries, numbers, expected):
    names = (f"last_{stage}_collective" for stage in ("enqueued", "started", "completed"))
    record = FlightRecord({"entries": entries, "pg_status": {"0": dict(zip(names, numbers, strict=True))}})
    assert record.queue(0) == expected


def test_a_batch_is_one_timed_work():
    entries = batch(5, "completed")
    entries[-1] |= {"duration_ms": 1.5, "record_id": 7, "time_created_ns": 1000}
    assert FlightRecord({"entries": entries}).timed == {
        (7, 1000): (0, wire.RECV, None, 1000, 1_500_000, 2, 24)
    }
