import os

from edge_agent.probe import wire
from edge_agent.probe.always_on.event_queue import MAX_MARKS, MAX_ROWS, EventQueue
from edge_agent.probe.always_on.groups import MAX_GROUPS
from edge_agent.probe.channel import ProbeSockets
from rankwatch._internal.model.limits import MAX_TEXT_LENGTH
from rankwatch.v1 import events_pb2 as events
from tests.edge_agent.probe.listening import Listener


def test_an_absent_slow_or_dead_agent_never_blocks(tmp_path):
    channel = ProbeSockets([str(tmp_path / "nowhere/agent.sock"), str(wire.socket_path(tmp_path))])
    channel.connect()
    assert not channel.send(b"x")
    with Listener(tmp_path, [os.getpid()]):
        channel.connect()
        sent = [channel.send(bytes(wire.MAX_MESSAGE_BYTES)) for _ in range(50)]
        assert (sent[0], sent[-1]) == (True, False)
    assert not channel.send(b"x")
    for _ in range(2):
        assert channel.wait_for_requests(0) == []
    assert not channel.connected
    channel.close()


def test_the_fullest_report_fits_in_a_message():
    queue = EventQueue()
    for _ in range(MAX_ROWS + 5):
        queue.operation(0, 1, 1, 1, 1, 1, -1, 0)
        queue.mark(1, 10**16)
    rows, marks = queue.take()
    assert queue.dropped == 5 + (MAX_ROWS + 5 - MAX_MARKS)
    group = dict.fromkeys(wire.GroupState.__annotations__, 10**8) | {"name": "f" * 40, "counter": "nccl"}
    body = {"marks": marks, "groups": [group] * 2 * MAX_GROUPS, "faults": ["x" * 300] * 7}
    assert len(wire.encode(wire.MessageKind.REPORT, body, b"".join(rows))) < wire.MAX_MESSAGE_BYTES - 1000


def test_its_numbers_are_those_of_the_protocol():
    assert wire.MAX_TEXT_LENGTH == MAX_TEXT_LENGTH
    for enum, prefix in ((events.Op, "OP_"), (events.Mark, "MARK_"), (events.Timing, "TIMING_")):
        for name, number in enum.items():
            if name not in (f"{prefix}UNSPECIFIED", "TIMING_DEVICE"):
                assert getattr(wire, name.removeprefix(prefix)) == number
