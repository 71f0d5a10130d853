"""The collector's side of the socket, with this process as a sender that may say anything."""

import os
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.collector import GroupProgress, RankReading
from edge_agent.collectors.collectives.probe_reports import ProbeReports
from edge_agent.probe import wire
from rankwatch._internal.model.batches import MAX_SEQ
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.measures_pb2 import MEASURE_DATA_WAIT_RATIO, MEASURE_LOSS, MEASURE_LOSS_NOT_FINITE_RATIO
from tests.edge_agent.probe.listening import Listener

GROUP = {"id": 4, "name": "0", "counter": "", "rank": 1, "size": 2, "timing": wire.BLOCKING}
GROUP |= {"base": 10, "entered": 17, "completed": 16, "awaited_peer": -1}
CALL = {
    "group": 4,
    "number": 17,
    "op": wire.BROADCAST,
    "size_bytes": 8,
    "location": ["a" * 5000, 1 << 40, "f"],
}


def report(rows=b"", **changes):
    body = {
        "time_ns": time.monotonic_ns(),
        "watched": True,
        "calls": 0,
        "messages": 0,
        "dropped": 0,
        "phases": {},
    }
    body |= {"gauges": {}, "marks": [], "groups": [GROUP], "faults": []}
    return wire.encode(wire.MessageKind.REPORT, body | changes, rows)


def connect(data_dir):
    connection = wire.new_socket()
    with wire.short_address(str(wire.socket_path(data_dir))) as address:
        connection.connect(address)
    return connection


@pytest.fixture
def link(tmp_path):
    with Listener(tmp_path, [os.getpid()]) as listener, connect(tmp_path) as connection:
        listener.tick()
        assert wire.split(connection.recv(999))[0] == wire.MessageKind.WATCH
        listener.forget()
        yield listener, connection


def test_reports_become_readings(link):
    listener, connection = link
    now = time.monotonic_ns()
    rows = wire.ROW.pack(4, wire.BLOCKING, wire.ALL_REDUCE, 16, now - 9, now - 5, -1, 64)
    rows += wire.ROW.pack(4, wire.BLOCKING, wire.SEND, 3, now - 4, now - 2, 0, 8)
    from_the_future = wire.ROW.pack(4, wire.BLOCKING, wire.ALL_REDUCE, 17, now, now + 10**12, -1, 0)
    connection.send(report(phases={"data_wait": [50, 1000]}, dropped=7))
    connection.send(wire.encode(99, {"from": "a later release"}))
    later = {"phases": {"data_wait": [300, 2000]}, "gauges": {"loss": -1.5, "new": 1}, "dropped": 9}
    connection.send(report(rows + from_the_future, **later, faults=["a\x1b[2Jb"]))
    listener.tick()
    # A probe that has fallen silent still stands where it stood.
    listener.tick()
    (heard,) = listener.heard
    assert [(row.seq, row.peer, row.end_ns) for row in heard.rows] == [(6, -1, now - 5), (3, 0, now - 2)]
    assert heard.progress == {"0": GroupProgress(7, 6, -1)}
    assert heard.samples == {MEASURE_DATA_WAIT_RATIO: [0.25], MEASURE_LOSS: [-1.5]}
    assert (heard.dropped, heard.partial) == (3, [False, False])
    assert listener.health.detail.endswith("a [2Jb")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"hi", "must have 8 to"),
        (bytes(wire.MAX_MESSAGE_BYTES + 9), "must have 8 to"),
        (struct.pack("<HHI", 2, 1, 0), "has format 2"),
        (report(b"x"), "cut short"),
        (report(calls="many"), "malformed"),
        (report(calls=10**30), "out of range"),
        (report(time_ns=1 << 61), "clock"),
        (report(groups=[GROUP | {"rank": 2}]), "impossible"),
        (report(groups=[GROUP | {"name": "a\nb"}]), "impossible"),
        (report(groups=[GROUP] * 300), "more groups"),
        (report(waiting_calls=[CALL | {"size_bytes": 1 << 70}]), "impossible waiting call"),
        (wire.encode(wire.MessageKind.FAILURE, {"exception": "boom"}), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_ends_the_link_and_says_why(link, tmp_path, message, cause):
    listener, connection = link
    connection.send(message)
    listener.tick()
    assert connection.recv(9) == b""
    with connect(tmp_path) as again:
        listener.tick()
        assert again.recv(9) == b""
    assert listener.health.state == events.COLLECTOR_STATE_DEGRADED
    assert cause in listener.health.detail


@pytest.mark.parametrize(
    ("pid", "uid"), [(os.getppid(), os.geteuid()), (os.getpid(), os.geteuid() + 1)], ids=["pid", "uid"]
)
def test_only_a_ranks_own_process_is_heard(tmp_path, pid, uid):
    with Listener(tmp_path, [pid], uid) as listener, connect(tmp_path) as connection:
        connection.send(report())
        listener.tick()
        assert not listener.heard[0].progress
        assert not listener.collector._links


def test_a_waiting_call_has_the_shared_number_and_fits_in_a_batch(link):
    listener, connection = link
    connection.send(report(waiting_calls=[CALL]))
    listener.tick()
    call = listener.heard[0].waiting_calls["0"]
    assert (call.seq, call.op, len(call.location.file)) == (7, events.OP_BROADCAST, wire.MAX_TEXT_LENGTH)


def test_an_exception_is_repeated_after_the_probe_has_gone(link):
    listener, connection = link
    found = {"time_ns": 1 << 70, "type": "KeyError", "message": "m" * 5000, "location": None}
    connection.send(wire.encode(wire.MessageKind.FAILURE, {"exception": found}))
    connection.close()
    for _ in range(3):
        listener.tick()
        exception = listener.heard[0].exception
        assert (exception.type, len(exception.message)) == ("KeyError", wire.MAX_TEXT_LENGTH)
        assert exception.time_ns < time.monotonic_ns() and not exception.HasField("location")


def test_a_tick_that_ends_in_nan_has_no_loss(link):
    listener, connection = link
    connection.send(report(gauges={"loss": 2.0, "losses": 3, "losses_not_finite": 0}))
    connection.send(report(gauges={"losses": 1, "losses_not_finite": 1}))
    listener.tick()
    assert listener.heard[0].samples == {MEASURE_LOSS_NOT_FINITE_RATIO: [0.25]}


def test_it_says_why_no_probe_is_heard(tmp_path):
    tmp_path.chmod(0o700)
    with Listener(tmp_path, [os.getpid()]) as listener:
        listener.tick()
        assert "no rank has the probe" in listener.health.detail
        listener.watch([os.getpid()], os.geteuid() + 1)
        listener.tick()
        assert f"{tmp_path} is closed" in listener.health.detail


def test_outside_a_window_only_a_job_that_moves_is_partial(link):
    listener, connection = link
    for entered, messages in ((17, 0), (18, 0), (18, 1), (18, 1)):
        connection.send(report(watched=False, messages=messages, groups=[GROUP | {"entered": entered}]))
        listener.tick()
    assert listener.heard[0].partial == [True, True, True, False]


def test_a_flood_is_read_only_so_far_each_tick(link):
    listener, connection = link
    for _ in range(100):
        connection.send(report(marks=[[wire.STEP, time.monotonic_ns()]]))
    listener.tick()
    assert len(listener.heard[0].marks) == 32


def test_a_second_agent_leaves_the_socket_alone_and_a_dead_ones_is_taken_over(tmp_path):
    with Listener(tmp_path) as first:
        with Listener(tmp_path) as second:
            second.tick()
            assert second.health.state == events.COLLECTOR_STATE_UNAVAILABLE
            assert "another agent" in second.health.detail
        assert wire.socket_path(tmp_path).stat().st_mode & 0o777 == 0o666
        first.collector._listener.close()
        with Listener(tmp_path):
            connect(tmp_path).close()


int64 = st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 30)
times = int64 | st.integers(900, 1100)
any_row = st.tuples(
    st.integers(3, 4), st.integers(0, 4), st.integers(0, 12), int64, times, times, st.integers(-3, 3), int64
)


@given(st.lists(any_row, max_size=30))
def test_each_row_is_valid_or_counted_as_dropped(rows):
    reports, reading = ProbeReports(0), RankReading()
    _, text, packed = wire.split(report(b"".join(wire.ROW.pack(*row) for row in rows), time_ns=1000))
    reports.add(text, packed, reading, 1050)
    reports.finish(reading, 1050)
    assert sum(len(columns["op"]) for columns in reading.operations.values()) + reading.dropped_events == len(
        rows
    )
    for columns in reading.operations.values():
        assert ((columns["seq"] >= -1) & (columns["seq"] < MAX_SEQ)).all()
        assert ((columns["start_ns"] <= columns["end_ns"]) & (columns["end_ns"] <= 1050)).all()
        assert ((columns["peer"] >= -1) & (columns["peer"] < 2)).all()


def test_a_link_put_in_the_sockets_place_is_not_followed(tmp_path, monkeypatch):
    private = tmp_path / "private"
    private.touch(0o600)
    monkeypatch.setattr("socket.socket.bind", lambda *_: wire.socket_path(tmp_path).symlink_to(private))
    with Listener(tmp_path) as listener:
        listener.tick()
    assert "another file has taken its place" in listener.health.detail
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_graphs_launch_is_marked_once_where_the_uprobes_see_it_too():
    reports, launch = ProbeReports(0), events.MARK_GRAPH_LAUNCH

    def marks_after(seconds, from_uprobes):
        now, reading = seconds * 10**9, RankReading(marks=list(from_uprobes))
        _, text, rows = wire.split(report(time_ns=now, marks=[(launch, now), (events.MARK_STEP, now)]))
        reports.add(text, rows, reading, now)
        reports.finish(reading, now)
        return [mark for mark, _ in reading.marks]

    assert marks_after(1, [(launch, 1)]) == [launch, events.MARK_STEP]
    assert marks_after(2, []) == [events.MARK_STEP]
    assert marks_after(60, []) == [launch, events.MARK_STEP]
